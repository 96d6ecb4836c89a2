//! Emulates a link for kernels without netem: a queue in front of a rate limit, and then delay,
//! jitter, loss and reordering. `bench/wire.py` sets it up.
//!
//! It reads IPv4 packets from a TUN device on its standard input, and sends them through a raw socket
//! on its standard output. It ends with its parent.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    env,
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read},
    net::{Ipv4Addr, UdpSocket},
    os::{fd::AsFd, unix::process::parent_id},
    process, thread,
    time::{Duration, Instant},
};

/// How many packets pass one that is reordered. QUIC and TCP take three for a sign of loss.
const OVERTAKERS: u64 = 5;
/// While packets are on their way, they are read and sent only this often, since waking is costly.
const TICK: Duration = Duration::from_micros(300);

/// A number from 0 to 1 that is the same in every run.
fn chance(key: impl Hash) -> f64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish() as f64 / u64::MAX as f64
}

fn main() -> io::Result<()> {
    let numbers = env::args().skip(1).map(|word| word.parse().map_err(io::Error::other));
    let numbers: Vec<f64> = numbers.collect::<io::Result<_>>()?;
    let [seed, bits_a_second, queue_bytes, delay, jitter, loss, reordering] = numbers[..] else {
        return Err(io::Error::other("expected the arguments that wire.py gives"));
    };
    let parent = parent_id();
    thread::spawn(move || {
        while parent_id() == parent {
            thread::sleep(Duration::from_millis(200));
        }
        process::exit(0);
    });
    let mut tunnel = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    // Only sockets have a method for this, but it works on any descriptor.
    let mode = UdpSocket::from(io::stdin().as_fd().try_clone_to_owned()?);
    let wire = UdpSocket::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (mut buffer, mut free_at, mut count) = (vec![0; 1 << 16], Instant::now(), 0);
    // Packets that wait to be overtaken, by the count at which each goes on.
    let mut held = BTreeMap::new();
    let mut on_the_way = BTreeMap::<(Instant, u64), Vec<u8>>::new();
    loop {
        mode.set_nonblocking(!on_the_way.is_empty())?;
        while let Ok(len) = tunnel.read(&mut buffer) {
            count += 1;
            let (now, chance) = (Instant::now(), |what: u8| chance((seed as u64, count, what)));
            let queued_bytes = (free_at.max(now) - now).as_secs_f64() * bits_a_second / 8.0;
            if buffer[0] >> 4 != 4 || queued_bytes + len as f64 > queue_bytes {
                continue;
            }
            free_at = free_at.max(now) + Duration::from_secs_f64(8.0 * len as f64 / bits_a_second);
            let due = free_at + Duration::from_secs_f64(delay + jitter * chance(0));
            if chance(1) >= loss {
                let overtakers = if chance(2) < reordering { OVERTAKERS } else { 0 };
                held.insert((count + overtakers, Reverse(count)), buffer[..len].to_vec());
            }
            let was_idle = on_the_way.is_empty();
            while let Some(first) = held.first_entry().filter(|first| first.key().0 <= count) {
                let place = 2 * count + u64::from(first.key().1 != Reverse(count));
                on_the_way.insert((due, place), first.remove());
            }
            if was_idle && !on_the_way.is_empty() {
                mode.set_nonblocking(true)?;
            }
        }
        let now = Instant::now();
        while let Some(first) = on_the_way.first_entry().filter(|first| first.key().0 <= now) {
            let packet = first.remove();
            let to = Ipv4Addr::new(packet[16], packet[17], packet[18], packet[19]);
            // A link that is down loses the packet.
            let _ = wire.send_to(&packet, (to, 0));
        }
        if !on_the_way.is_empty() {
            thread::sleep(TICK);
        }
    }
}
