//! Turns a request into its pieces.

use paceline_protocol::{GroupInfo, Operation};

use crate::{
    Result,
    fused::{self, Expanded},
    piece::Piece,
    request::{Destination, Work},
    view::View,
};

impl Work {
    /// Checks everything, so that either all pieces can start or none does.
    pub(crate) fn expand(self, group: &GroupInfo, has_equal_parts: bool) -> Result<Expanded> {
        let plain = |pieces| Expanded { pieces, ..Expanded::default() };
        let mut expanded = match self {
            Self::One { operation, input, output } => {
                plain(vec![Piece::new(operation, input, output)])
            }
            Self::SendRecv { x, dst, src, tag, out } => {
                let (array, view) = out.map(|out| (out.spec, out.view)).unzip();
                plain(vec![
                    Piece::new(
                        Operation::Send { array: x.spec, dst, tag },
                        Some(x.view),
                        Destination::Nowhere,
                    ),
                    Piece::new(
                        Operation::Recv { src: Some(src), tag, array },
                        None,
                        view.map_or(Destination::New, Destination::View),
                    ),
                ])
            }
            Self::ReduceMany { method, scatter, xs, outs } => {
                fused::reduce(group, method, scatter, &xs, &outs)?
            }
            Self::AllgatherMany { xs, outs } => fused::allgather(group, &xs, outs)?,
        };
        let pieces = &mut expanded.pieces;
        pieces.iter().try_for_each(|piece| piece.check(group))?;
        // Chunks are written while others are still to be read, so an input that an output
        // overlaps must be copied first. A small input of the first piece needs no such copy, since
        // it is copied into its request before anything is written.
        for at in 0..pieces.len() {
            let spoiled = |input: &View| {
                pieces.iter().enumerate().any(|(other, piece)| {
                    matches!(&piece.output, Destination::View(output)
                        if !(has_equal_parts && input.is_block_of(output, group.rank.index()))
                            && input.is_spoiled_by(output, other == at && piece.operation.works_in_place()))
                })
            };
            if pieces[at]
                .input
                .as_ref()
                .is_some_and(|input| (at > 0 || !input.is_inline()) && spoiled(input))
            {
                pieces[at].snapshot()?;
            }
        }
        Ok(expanded)
    }
}
