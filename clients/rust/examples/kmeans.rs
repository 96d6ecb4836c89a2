//! k-means on points that are spread over the ranks.
//!
//! ```sh
//! cargo build -p paceline --example kmeans
//! paceline run -n 3 -- target/debug/examples/kmeans
//! ```

use paceline::Op;

const POINTS: usize = 30_000;
const CLUSTERS: usize = 3;

/// Stands for reading a data set: three clouds of points with whole coordinates.
fn point(index: usize) -> [f64; 2] {
    let centre = [[0, 0], [400, 100], [100, 500]][index % CLUSTERS];
    [(centre[0] + index * 37 % 101) as f64, (centre[1] + index * 59 % 103) as f64]
}

fn nearest(centres: &[[f64; 2]], [x, y]: [f64; 2]) -> usize {
    let distance = |at: &usize| (centres[*at][0] - x).hypot(centres[*at][1] - y);
    (0..centres.len()).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(0)
}

fn main() -> paceline::Result<()> {
    let comm = paceline::connect()?;
    let mine: Vec<_> =
        (comm.rank() as usize..POINTS).step_by(comm.size() as usize).map(point).collect();

    let mut centres = [[0.0; 2]; CLUSTERS];
    if comm.rank() == 0 {
        centres = std::array::from_fn(point);
    }
    comm.broadcast(centres.as_flattened_mut(), 0)?;

    for step in 0..10 {
        let mut sums = [[0.0; 2]; CLUSTERS];
        let mut counts = [0.0; CLUSTERS];
        for &[x, y] in &mine {
            let at = nearest(&centres, [x, y]);
            sums[at] = [sums[at][0] + x, sums[at][1] + y];
            counts[at] += 1.0;
        }
        // The label makes a rank that skips a step an error, instead of a wrong result.
        comm.with_label(format!("step {step}"))
            .allreduce_many(&mut [sums.as_flattened_mut(), &mut counts], Op::Sum)?;
        centres = std::array::from_fn(|at| sums[at].map(|sum| sum / counts[at]));
    }

    if let Some(shares) = comm.gather(&[mine.len() as u64], 0)? {
        println!("points on each rank: {:?}", &shares[..]);
        println!("centres: {centres:?}");
    }
    Ok(())
}
