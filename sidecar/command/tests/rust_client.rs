//! The typed Rust API, against plain loops. Each test runs itself as the ranks of a real job.

use std::{env, process::Command, time::Duration};

use paceline::{Agreement, Communicator, ErrorKind, Grouping, Method, Op, Rank, RankSet, Result};

/// Runs `body` in a world of one, and then on two pods of two ranks.
fn on_ranks(test: &str, body: fn(&Communicator) -> Result<()>) -> anyhow::Result<()> {
    body(&paceline::connect()?)?;
    if env::var_os("PACELINE_SOCKET").is_none() {
        let job = Command::new(env!("CARGO_BIN_EXE_paceline"))
            .args([
                "run",
                "-n",
                "2",
                "--ranks-per-pod",
                "2",
                "--timeout",
                "60",
                "--group",
                "pair=2",
                "--",
            ])
            .arg(env::current_exe()?)
            .args(["--exact", test])
            .output()?;
        let output = String::from_utf8_lossy(&job.stdout);
        assert_eq!(
            output.matches("1 passed").count(),
            4,
            "{output}{}",
            String::from_utf8_lossy(&job.stderr)
        );
    }
    Ok(())
}

const LENGTHS: [usize; 2] = [24, 240_000];

fn data(rank: u32, len: usize) -> Vec<i64> {
    (0..len as i64).map(|index| index * 7 + i64::from(rank)).collect()
}

fn sum(comm: &Communicator, len: usize) -> Vec<i64> {
    (0..len)
        .map(|index| (0..comm.size()).map(|rank| index as i64 * 7 + i64::from(rank)).sum())
        .collect()
}

fn block(comm: &Communicator, all: &[i64]) -> Vec<i64> {
    all.chunks(all.len() / comm.size() as usize)
        .nth(comm.rank() as usize)
        .unwrap_or_default()
        .to_vec()
}

#[test]
fn reductions() -> anyhow::Result<()> {
    on_ranks("reductions", |comm| {
        for len in LENGTHS {
            let (x, total, root) = (data(comm.rank(), len), sum(comm, len), comm.size() - 1);
            let (mut shared, mut out) = (comm.empty::<i64>(len)?, vec![0; len]);
            shared.copy_from_slice(&x);
            let handle = comm.start_allreduce(shared, Op::Sum)?;
            comm.allreduce_into(&x, &mut out, Method { reproducible: true, ..Op::Sum.into() })?;
            assert_eq!((&handle.wait()?[..], &out), (&total[..], &total));
            assert_eq!(
                comm.reduce(&x, Op::Sum, root)?.as_deref(),
                (comm.rank() == root).then_some(&total[..])
            );
            assert_eq!(*comm.reduce_scatter(&x, Op::Sum)?, block(comm, &total));
            assert_eq!(*comm.start_reduce_scatter(x.clone(), Op::Local)?.wait()?, block(comm, &x));
            assert_eq!(
                comm.reduce_scatter_many(&[&x, &x[..8]], Op::Sum)?,
                [block(comm, &total), block(comm, &total[..8])]
            );
            let mut pieces = x.clone();
            comm.allreduce_many(&mut pieces.chunks_mut(len / 5).collect::<Vec<_>>(), Op::Sum)?;
            assert_eq!(pieces, total);
        }
        Ok(())
    })
}

#[test]
fn movements() -> anyhow::Result<()> {
    on_ranks("movements", |comm| {
        for len in LENGTHS {
            let (x, size, root) = (data(comm.rank(), len), comm.size(), comm.size() / 2);
            let all: Vec<_> = (0..size).flat_map(|rank| data(rank, len)).collect();
            let is_root = comm.rank() == root;
            assert_eq!(comm.start_broadcast(x.clone(), root)?.wait()?, data(root, len));
            assert_eq!(*comm.start_allgather(x.clone())?.wait()?, all);
            assert_eq!(*comm.allgather_many(&[&[], &x])?[1], all);
            assert_eq!(comm.gather(&x, root)?.as_deref(), is_root.then_some(&all[..]));
            assert_eq!(*comm.scatter(is_root.then_some(&all[..]), root)?, x);
            let received: Vec<_> =
                (0..size).flat_map(|rank| block(comm, &data(rank, len))).collect();
            assert_eq!(*comm.start_alltoall(x.clone(), None)?.wait()?, received);

            let columns = comm.with_shape(&[len as u64 / 4, 4]).redistribute(&x, 0, 1)?;
            assert_eq!(
                *columns,
                all.chunks(4).flat_map(|row| block(comm, row)).collect::<Vec<_>>()
            );
            let reshaped = comm.reshape(&x, &[-1, 3])?;
            assert_eq!((reshaped.shape(), &*reshaped), (&[len as u64 / 3, 3][..], &x[..]));
        }
        Ok(())
    })
}

#[test]
fn messages_and_groups() -> anyhow::Result<()> {
    on_ranks("messages_and_groups", |comm| {
        let (after, before) =
            ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
        for len in LENGTHS {
            let mut x = data(comm.rank(), len);
            let (receive, send) =
                (comm.start_recv::<i64>(None, 3)?, comm.start_send(x.clone(), after, 3)?);
            let (received, sender) = receive.wait()?;
            assert_eq!(
                (&*received, sender, send.wait()?),
                (&data(before, len)[..], before, x.clone())
            );
            assert_eq!(*comm.sendrecv(&x, after, before, 0)?, data(before, len));
            comm.sendrecv_in_place(&mut x, after, before, 0)?;
            assert_eq!(x, data(before, len));
        }
        let members =
            |group: Communicator| group.allgather(&[comm.rank()]).map(|ranks| ranks.to_vec());
        let ranks = |keep: &dyn Fn(&u32) -> bool| (0..comm.size()).filter(keep).collect::<Vec<_>>();
        assert_eq!(members(comm.named_group("pair")?)?, ranks(&|rank| rank / 2 == comm.rank() / 2));
        let columns = Grouping::consecutive(comm.size(), comm.size().min(2))?.transpose(None)?;
        assert_eq!(members(comm.group(columns)?)?, ranks(&|rank| rank % 2 == comm.rank() % 2));
        assert_eq!(comm.split(Some(0), None)?.map(members).transpose()?, Some(ranks(&|_| true)));
        Ok(())
    })
}

#[test]
fn errors() -> anyhow::Result<()> {
    on_ranks("errors", |comm| {
        let kind = |result: Result<()>| result.map_err(|error| (error.kind, error.ranks));
        assert_eq!(
            kind(comm.allreduce(&mut [1], Op::Mean)),
            Err((ErrorKind::Usage, RankSet::default()))
        );
        assert_eq!(
            kind(comm.with_shape(&[2]).broadcast(&mut [1], 0)),
            Err((ErrorKind::Usage, RankSet::default()))
        );
        comm.start_barrier()?.wait()?;
        // The timeout below fails the group, so it must wait until all have left the barrier.
        comm.send::<u8>(&[], 0, 1)?;
        (0..comm.size())
            .filter(|_| comm.rank() == 0)
            .try_for_each(|rank| comm.recv::<u8>(Some(rank), 1).map(drop))?;
        let waiting =
            comm.with_timeout(Duration::from_millis(if comm.rank() == 0 { 50 } else { 60_000 }));
        assert_eq!(
            kind(waiting.recv::<u8>(Some(0), 0).map(drop)),
            Err((ErrorKind::Stall, RankSet::of(Rank(0))))
        );
        assert_eq!(comm.regroup()?.epoch(), 2);
        Ok(())
    })
}

#[test]
fn agreement_and_saved_state() -> anyhow::Result<()> {
    on_ranks("agreement_and_saved_state", |comm| {
        assert!(comm.agree(true)?.agreed);
        let Agreement { agreed, joiners } = comm.agree(comm.rank() + 1 != comm.size())?;
        assert_eq!((agreed, joiners), (false, 0));
        assert!(comm.load::<i64>("state")?.is_none());
        for len in LENGTHS {
            comm.save("state", &data(comm.rank(), len))?;
            assert_eq!(comm.load::<i64>("state")?.as_deref(), Some(&data(comm.rank(), len)[..]));
        }
        Ok(())
    })
}
