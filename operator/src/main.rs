//! The program is a library, so that it is compiled once however often it is linked.

fn main() -> anyhow::Result<()> {
    paceline_operator::main()
}
