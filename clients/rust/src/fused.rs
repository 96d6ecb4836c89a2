//! The `_many` calls, which treat a list of arrays as one.
#![allow(unsafe_code)]

use paceline_core::{ArraySpec, DType, Method, Rank, RankSet, list, schedule::block};
use paceline_protocol::{GroupInfo, Movement, Operation, Target};

use crate::{
    Error, ErrorKind, Result,
    buffer::OwnedArray,
    piece::{Piece, check_writable},
    request::{Destination, Operand},
    view::View,
};

/// How many of a list's arrays a mismatch error shows. A hash stands for the rest.
const ARRAYS_SHOWN: usize = 8;
/// Stands in a rank's header for an output that the rank has not allocated.
const NO_OUT: u64 = u64::MAX;

#[derive(Default)]
pub(crate) struct Expanded {
    pub pieces: Vec<Piece>,
    /// The arrays of a fused call, as its signature names them.
    pub fused: Option<String>,
    pub unpack: Option<Unpack>,
}

/// Names a list in a call's signature.
fn describe(arrays: &[&ArraySpec], noun: &str) -> String {
    // FNV-1a over words. Clients of different releases must agree on it, so no library's will do.
    let mut hash = 0xcbf2_9ce4_8422_2325u64;
    let mut add = |word: u64| hash = (hash ^ word).wrapping_mul(0x100_0000_01b3).rotate_left(29);
    for array in arrays {
        match array.element.number() {
            Ok(dtype) => add(dtype as u64),
            Err(_) => array.element.to_string().bytes().for_each(|byte| add(byte.into())),
        }
        array.shape.iter().copied().chain([u64::MAX]).for_each(&mut add);
    }
    let mut shown = list(arrays.iter().take(ARRAYS_SHOWN));
    shown.truncate(shown.floor_char_boundary(512));
    let more = if arrays.len() > ARRAYS_SHOWN { ", ..." } else { "" };
    format!("{} {noun} ({shown}{more}; hash {hash:016x})", arrays.len())
}

fn check_lists(xs: &[Operand], outs: Option<&[Operand]>) -> Result<()> {
    if let Some(outs) = outs.filter(|outs| outs.len() != xs.len()) {
        return Err(Error::usage(format!(
            "out has {} arrays, but xs has {}",
            outs.len(),
            xs.len()
        )));
    }
    xs.iter().chain(outs.unwrap_or_default()).try_for_each(|Operand { spec, view }| {
        spec.check()?;
        if spec.bytes() != view.bytes() as u64 {
            return Err(Error::usage(format!("the memory given does not fit {spec}")));
        }
        Ok(())
    })
}

/// One reduction for each type in the list. They run side by side.
pub fn reduce(
    group: &GroupInfo,
    method: Method,
    scatter: bool,
    xs: &[Operand],
    outs: &[Operand],
) -> Result<Expanded> {
    check_lists(xs, Some(outs))?;
    let to = if scatter { Target::Blocks } else { Target::All };
    let mut types = Vec::new();
    for (at, (x, out)) in xs.iter().zip(outs).enumerate() {
        if let Some(result) =
            to.output(&x.spec, group.rank, group.size).filter(|result| *result != out.spec)
        {
            return Err(Error::usage(format!(
                "out[{at}] is {}, but the result is {result}",
                out.spec
            )));
        }
        let dtype = x.spec.element.number().and_then(|dtype| method.check(dtype).map(|()| dtype));
        let dtype = dtype.map_err(|invalid| Error::usage(format!("xs[{at}]: {invalid}")))?;
        if !types.contains(&dtype) {
            types.push(dtype);
        }
    }
    let piece = |dtype: DType| {
        let pairs = || xs.iter().zip(outs).filter(|(x, _)| x.spec.element == dtype.into());
        // For a scatter, each rank's blocks of all arrays lie together.
        let mut input = View::default();
        let mut output = View::default();
        let mut counts = Vec::new();
        let parts = if scatter { group.size.into() } else { 1 };
        for part in 0..parts {
            let before = input.bytes();
            for (x, _) in pairs() {
                let rows = block(x.spec.rows(), parts, part);
                let row_bytes = x.view.bytes().checked_div(x.spec.rows() as usize).unwrap_or(0);
                input.push(&x.view, rows.start as usize * row_bytes..rows.end as usize * row_bytes);
            }
            counts.push(((input.bytes() - before) / dtype.bytes()) as u64);
        }
        pairs().for_each(|(_, out)| output.push(&out.view, 0..out.view.bytes()));
        let array = ArraySpec::new(dtype, &[counts.iter().sum()]);
        let to = if scatter { Target::Rows(counts) } else { Target::All };
        Piece::new(Operation::Reduce { array, method, to }, Some(input), Destination::View(output))
    };
    let mut pieces: Vec<_> = types.into_iter().map(piece).collect();
    if pieces.is_empty() {
        pieces.push(Piece::new(Operation::Barrier, None, Destination::Nowhere));
    }
    let arrays: Vec<_> = xs.iter().map(|x| &x.spec).collect();
    Ok(Expanded { pieces, fused: Some(describe(&arrays, "arrays")), unpack: None })
}

/// One allgather of bytes. Each rank sends its world rank and the rows of its arrays and outputs,
/// and then the arrays.
pub fn allgather(
    group: &GroupInfo,
    xs: &[Operand],
    outs: Option<Vec<Operand>>,
) -> Result<Expanded> {
    check_lists(xs, outs.as_deref())?;
    let rows: Vec<_> = xs.iter().map(|x| x.spec.row()).collect();
    let mut header = OwnedArray::zeroed(ArraySpec::new(DType::UInt64, &[2 * xs.len() as u64 + 1]))?;
    header.words[2 * xs.len()] = group.world_rank.0.into();
    for (at, x) in xs.iter().enumerate() {
        let out = outs.as_ref().map(|outs| &outs[at]);
        if let Some(out) = out.filter(|out| out.spec != rows[at].stacked(out.spec.rows())) {
            return Err(Error::usage(format!(
                "out[{at}] is {}, which cannot be the allgather of {}",
                out.spec, x.spec
            )));
        }
        out.map_or(Ok(()), |out| check_writable(&out.view))?;
        header.words[2 * at..][..2]
            .copy_from_slice(&[x.spec.rows(), out.map_or(NO_OUT, |out| out.spec.rows())]);
    }
    // SAFETY: the piece, and then its entry, keep the header for as long as the view.
    let mut input = unsafe { header.view() };
    xs.iter().for_each(|x| input.push(&x.view, 0..x.view.bytes()));
    let array = Some(ArraySpec::new(DType::UInt8, &[input.bytes() as u64]));
    let operation = Operation::Move { how: Movement::Allgather, array, out: None };
    let piece =
        Piece { owned: vec![header], ..Piece::new(operation, Some(input), Destination::New) };
    let fused = Some(describe(&rows.iter().collect::<Vec<_>>(), "kinds of row"));
    Ok(Expanded {
        pieces: vec![piece],
        fused,
        unpack: Some(Unpack { size: group.size, rows, outs }),
    })
}

/// What turns the bytes of a fused allgather back into arrays.
pub struct Unpack {
    size: u32,
    rows: Vec<ArraySpec>,
    outs: Option<Vec<Operand>>,
}

impl Unpack {
    /// Returns the new arrays, if there are no outputs to fill. Every rank sees every header, so
    /// all of them find an output that does not fit.
    pub fn unpack(self, mut gathered: &[u8]) -> Result<Vec<OwnedArray>> {
        let mismatch = |detail: String| Error::new(ErrorKind::Mismatch, Default::default(), detail);
        let mut take = |bytes: u64| {
            gathered
                .split_off(..bytes as usize)
                .ok_or_else(|| mismatch("a rank's part of allgather_many is cut short".into()))
        };
        let mut blocks = vec![Vec::new(); self.rows.len()];
        let mut world_ranks = Vec::new();
        for _ in 0..self.size {
            let header: Vec<u64> =
                bytemuck::pod_collect_to_vec(take(16 * self.rows.len() as u64 + 8)?);
            world_ranks.push(Rank(header[2 * self.rows.len()] as u32));
            for ((blocks, row), lengths) in blocks.iter_mut().zip(&self.rows).zip(header.chunks(2))
            {
                blocks.push((
                    lengths[0],
                    lengths[1],
                    take(lengths[0].saturating_mul(row.bytes()))?,
                ));
            }
        }
        let mut results = Vec::new();
        for (at, (blocks, row)) in blocks.iter().zip(&self.rows).enumerate() {
            let result =
                row.stacked(blocks.iter().map(|block| block.0).fold(0, u64::saturating_add));
            let misfits = world_ranks
                .iter()
                .copied()
                .zip(blocks)
                .filter(|(_, block)| ![NO_OUT, result.rows()].contains(&block.1));
            let ranks: RankSet = misfits.map(|(rank, _)| rank).collect();
            if !ranks.is_empty() {
                return Err(Error {
                    ranks: ranks.clone(),
                    ..mismatch(format!(
                        "allgather_many gives {result}, which out[{at}] on {ranks} does not fit"
                    ))
                });
            }
            results.push(result);
        }
        let mut made = Vec::new();
        for (at, (blocks, result)) in blocks.iter().zip(results).enumerate() {
            let view = match &self.outs {
                Some(outs) => outs[at].view.clone(),
                // SAFETY: the view is used only in this pass of the loop.
                None => unsafe { made.push_mut(OwnedArray::zeroed(result)?).view() },
            };
            blocks.iter().try_fold(0, |start, block| {
                view.write(start, block.2).map(|()| start + block.2.len())
            })?;
        }
        Ok(made)
    }
}
