//! The notes of a signature check, as runs of consecutive ranks. If the ranks' notes are equal, a
//! check is then no larger in a large group than in a small one.

use std::ops::Range;

use paceline_core::Rank;
use paceline_protocol::peer::Note;

pub type Run = (Range<u32>, Note);

/// Sorts the runs, and joins neighbours that have the same note.
pub fn join(notes: &mut Vec<Run>) {
    notes.sort_by_key(|(ranks, _)| ranks.start);
    notes.dedup_by(|(next, next_note), (ranks, note)| {
        let continues = ranks.end == next.start && note == next_note;
        if continues {
            ranks.end = next.end;
        }
        continues
    });
}

/// Whether all that `part` says is also in `whole`.
pub fn includes(whole: &[Run], part: &[Run]) -> bool {
    part.iter().all(|(ranks, note)| {
        let covers = |other: &Range<u32>| other.start <= ranks.start && ranks.end <= other.end;
        whole.iter().any(|(other, other_note)| covers(other) && note == other_note)
    })
}

/// Each rank's note in rank order, if each of `size` ranks has exactly one.
pub fn of_each(notes: &[Run], size: u32) -> Option<impl Iterator<Item = (Rank, &Note)>> {
    let follow = |end, (ranks, _): &Run| (ranks.start == end).then_some(ranks.end);
    let each = notes.iter().flat_map(|(ranks, note)| ranks.clone().map(move |at| (Rank(at), note)));
    (notes.iter().try_fold(0, follow) == Some(size)).then_some(each)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn color(color: i64) -> Note {
        Note::Color { color: Some(color), key: None }
    }

    #[test]
    fn only_neighbours_with_equal_notes_share_a_run() {
        let note = |rank: u32| (rank..rank + 1, color((rank == 7).into()));
        let mut notes: Vec<_> = (0..4096).rev().filter(|rank| *rank != 100).map(note).collect();
        join(&mut notes);
        let expected = [(0..7, 0), (7..8, 1), (8..100, 0), (101..4096, 0)];
        assert_eq!(notes, expected.map(|(ranks, of)| (ranks, color(of))));
        assert!(includes(&notes, &[note(7), note(4095)]));
        assert!(!includes(&notes, &[note(100)]) && !includes(&notes, &[(7..8, color(0))]));
    }

    #[test]
    fn a_gap_or_an_overlap_is_not_a_note_from_each() {
        let count = |second| Some(of_each(&[(0..2, color(0)), (second, color(1))], 4)?.count());
        assert_eq!([2..4, 3..4, 1..4, 2..3].map(count), [Some(4), None, None, None]);
    }
}
