//! `paceline bench`: one collective over a range of sizes, in the columns of nccl-tests.

use std::{
    io::Write,
    ops::DerefMut,
    process::ExitCode,
    time::{Duration, Instant},
};

use clap::ValueEnum;
use paceline::{Communicator, Op};
use serde::Serialize;

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
enum Collective {
    #[value(alias = "all_reduce", alias = "all-reduce")]
    Allreduce,
    #[value(alias = "all_gather", alias = "all-gather")]
    Allgather,
    #[value(name = "reduce_scatter", alias = "reduce-scatter")]
    ReduceScatter,
    Broadcast,
    #[value(alias = "all_to_all", alias = "all-to-all")]
    Alltoall,
}

#[derive(clap::Args)]
pub struct Args {
    /// The collective to measure
    #[arg(default_value = "allreduce", ignore_case = true)]
    collective: Collective,

    /// The sizes to measure, in bytes, separated by commas. A size is that of a rank's input or
    /// result, whichever is larger. K, M and G are powers of 1024
    #[arg(long, value_delimiter = ',', default_value = "8,4K,256K,4M,64M", value_parser = size)]
    sizes: Vec<u64>,

    /// How long to measure each size
    #[arg(long, value_name = "SECONDS", default_value = "0.5", value_parser = crate::seconds)]
    time: Duration,

    /// Allocate the arrays in memory that is shared with the sidecar, as Communicator.empty() does
    #[arg(long)]
    shared: bool,

    /// Print one JSON document instead of a table
    #[arg(long)]
    json: bool,
}

fn size(text: &str) -> Result<u64, String> {
    let bytes = crate::bytes(text).ok().filter(|bytes| *bytes <= 64 << 30);
    bytes.ok_or_else(|| "expected a whole size up to 64G, such as 8, 4K or 64M".into())
}

#[derive(Serialize)]
struct Row {
    size_bytes: usize,
    count: usize,
    /// The mean of one call, on the slowest rank.
    time_us: f64,
    algbw_gb_per_s: f64,
    busbw_gb_per_s: f64,
    wrong: u64,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let comm = paceline::connect()?;
    let ranks = comm.size();
    let mut out = std::io::stdout();
    let mut rows = Vec::new();
    let table = comm.rank() == 0 && !args.json;
    if table {
        let name = args.collective.to_possible_value().unwrap_or_else(|| "".into());
        writeln!(out, "# {} of float32 over {ranks} ranks", name.get_name())?;
        writeln!(
            out,
            "# {:>10} {:>12} {:>12} {:>8} {:>8} {:>7}",
            "size", "count", "time", "algbw", "busbw", "#wrong"
        )?;
        writeln!(
            out,
            "# {:>10} {:>12} {:>12} {:>8} {:>8}",
            "(B)", "(elements)", "(us)", "(GB/s)", "(GB/s)"
        )?;
    }
    for &bytes in &args.sizes {
        let row = measure(&comm, args, bytes)?;
        if table {
            let Row {
                size_bytes,
                count,
                time_us,
                algbw_gb_per_s: algbw,
                busbw_gb_per_s: busbw,
                wrong,
            } = row;
            writeln!(
                out,
                "{size_bytes:>12} {count:>12} {time_us:>12.1} {algbw:>8.3} {busbw:>8.3} {wrong:>7}"
            )?;
        }
        rows.push(row);
    }
    if comm.rank() == 0 && args.json {
        let document = serde_json::json!({"version": 1, "collective": args.collective, "dtype": "float32", "ranks": ranks, "results": rows});
        writeln!(out, "{document}")?;
    }
    anyhow::ensure!(rows.iter().all(|row| row.wrong == 0), "some results had wrong values");
    Ok(ExitCode::SUCCESS)
}

/// Small integers, whose sums are exact, with a period that divides no chunk.
fn input(rank: usize, index: usize) -> f32 {
    ((index + 7 * rank) % PERIOD) as f32
}

const PERIOD: usize = 251;

fn measure(comm: &Communicator, args: &Args, bytes: u64) -> anyhow::Result<Row> {
    let rank = comm.rank() as usize;
    let ranks = comm.size() as usize;
    let others = (ranks - 1) as f64 / ranks as f64;
    let elements = (bytes as usize).div_ceil(4);
    let block = elements.div_ceil(ranks);
    let (count, result_count, bus_factor) = match args.collective {
        Collective::Allreduce => (elements, elements, 2.0 * others),
        Collective::Allgather => (block, block * ranks, others),
        Collective::ReduceScatter => (block * ranks, block, others),
        Collective::Broadcast => (elements, elements, 1.0),
        Collective::Alltoall => (block * ranks, block * ranks, others),
    };
    let mut x: Box<dyn DerefMut<Target = [f32]>> =
        if args.shared { Box::new(comm.empty(count)?) } else { Box::new(vec![0.0; count]) };
    let call = |x: &mut [f32]| match args.collective {
        Collective::Allreduce => comm.allreduce(x, Op::Sum).map(|()| None),
        Collective::Allgather => comm.allgather(x).map(Some),
        Collective::ReduceScatter => comm.reduce_scatter(x, Op::Sum).map(Some),
        Collective::Alltoall => comm.alltoall(x, None).map(Some),
        Collective::Broadcast => comm.broadcast(x, 0).map(|()| None),
    };
    let timed = |x: &mut [f32], calls: u32| {
        comm.barrier()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| call(x).map(drop))?;
        let mut seconds = [start.elapsed().as_secs_f64() / f64::from(calls)];
        comm.allreduce(&mut seconds, Op::Max).map(|()| seconds[0])
    };
    timed(&mut x, 1)?;
    let calls = (args.time.as_secs_f64() / timed(&mut x, 2)?).clamp(3.0, 1e6);
    let seconds = timed(&mut x, calls as u32)?;

    x.iter_mut().enumerate().for_each(|(index, value)| *value = input(rank, index));
    let gathered = call(&mut x)?;
    let sums: Vec<f32> =
        (0..PERIOD).map(|index| (0..ranks).map(|rank| input(rank, index)).sum()).collect();
    let expected = |index: usize| match args.collective {
        Collective::Allreduce => sums[index % PERIOD],
        Collective::Allgather => input(index / count, index % count),
        Collective::ReduceScatter => sums[(rank * block + index) % PERIOD],
        Collective::Alltoall => input(index / block, rank * block + index % block),
        Collective::Broadcast => input(0, index),
    };
    let result = gathered.as_deref().unwrap_or(&x);
    let mut wrong = [(0..result_count)
        .filter(|index| result.get(*index) != Some(&expected(*index)))
        .count() as u64];
    comm.allreduce(&mut wrong, Op::Sum)?;

    let size_bytes = 4 * count.max(result_count);
    let algbw = size_bytes as f64 / seconds / 1e9;
    Ok(Row {
        size_bytes,
        count,
        time_us: seconds * 1e6,
        algbw_gb_per_s: algbw,
        busbw_gb_per_s: algbw * bus_factor,
        wrong: wrong[0],
    })
}
