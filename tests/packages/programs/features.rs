//! Sums over two ranks, and asks for a GPU. It prints what comes of each.

use allfold::{Group, Op, cuda::Device};

fn main() -> allfold::Result<()> {
    let group = Group::from_env().inspect_err(|error| println!("no group: {error}"))?;
    let mut values = [group.rank() + 1].map(|value| value as f32);
    group.all_reduce(&mut values, Op::Sum)?;
    println!("sum over {}: {values:?}", group.link_to(1 - group.rank())?.kind);
    for error in [Device::count().unwrap_err(), Device::new(0).unwrap_err()] {
        println!("{:?}: {error}", error.kind());
    }
    group.shutdown()
}
