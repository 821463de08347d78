//! Makes one rank's call of a case, always on its CUDA stream.

use allfold::Result;

use crate::case::{Finish, Memory, Part, finish, queue, views};
pub use crate::rank::Rank as Caller;
use crate::reference::Model;

pub fn start<T: Model>(caller: &Caller, part: &Part) -> Result<Finish> {
    let mut storages = Vec::new();
    for (bytes, memory) in part.before.iter().zip(part.arguments.memories) {
        let mut values = vec![T::zeroed(); bytes.len() / size_of::<T>()];
        // SAFETY: `bytes` holds valid values of `T`, and `values` has room for them all.
        unsafe { values.as_mut_ptr().cast::<u8>().copy_from(bytes.as_ptr(), bytes.len()) };
        storages.push(match memory {
            Memory::Device => caller.device.upload(&values)?,
            _ => values.into(),
        });
    }
    let [_, input, output] = views(&part.arguments, &storages)?;
    let work = queue(caller.queue(), &part.arguments, &input, &output)?;
    Ok(finish(Some(work), storages))
}
