//! The program is a library, so that it is compiled once however often it is linked.

// Chunks are allocated and freed at the network's speed, and glibc would hand their pages back to
// the kernel each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    paceline_cli::main()
}
