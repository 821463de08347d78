//! Makes one rank's call of a case, in host memory.

use allfold::{Element, Group, Result};

use crate::case::Collective::*;
use crate::case::{Arguments, Finish, Memory, Part, finish, queue, views};
use crate::reference::Model;

pub type Caller = Group;

pub fn start<T: Model>(group: &Group, part: &Part) -> Result<Finish> {
    let arguments = &part.arguments;
    let mut storages = Vec::new();
    for (bytes, memory) in part.before.iter().zip(arguments.memories) {
        let (len, is_shared) = (bytes.len() / size_of::<T>(), memory == Memory::Shared);
        let storage = if is_shared { group.alloc(len)? } else { vec![T::zeroed(); len].into() };
        let mut values = storage.try_borrow_mut()?;
        // SAFETY: `bytes` holds `len` valid values of `T`, and the guard has room for as many.
        unsafe { values.as_mut_ptr().cast::<u8>().copy_from(bytes.as_ptr(), size_of::<T>() * len) };
        storages.push(storage);
    }
    let [whole, input, output] = views(arguments, &storages)?;
    let mut work = None;
    if arguments.is_async {
        work = Some(queue(group.queue(), arguments, &input, &output)?);
    } else if arguments.is_in_place {
        in_place(group, arguments, &mut whole.try_borrow_mut()?)?;
    } else {
        apart(group, arguments, &input.try_borrow()?, &mut output.try_borrow_mut()?)?;
    }
    Ok(finish(work, storages))
}

fn in_place<T: Element>(group: &Group, arguments: &Arguments, data: &mut [T]) -> Result<()> {
    let (Arguments { op, root, .. }, [given, taken]) = (arguments, arguments.splits());
    match arguments.collective {
        AllReduce => group.all_reduce(data, *op),
        Reduce => group.reduce(data, *op, *root),
        ReduceScatter => group.reduce_scatter(data, *op, given),
        AllGather => group.all_gather(data, taken),
        Broadcast => group.broadcast(data, *root),
        Gather => group.gather(data, taken, *root),
        Scatter => group.scatter(data, given, *root),
        AllToAll => group.all_to_all(data, given),
    }
}

fn apart<T: Element>(
    group: &Group,
    arguments: &Arguments,
    input: &[T],
    output: &mut [T],
) -> Result<()> {
    let (Arguments { op, root, .. }, [given, taken]) = (arguments, arguments.splits());
    match arguments.collective {
        AllReduce => group.all_reduce_into(input, output, *op),
        Reduce => group.reduce_into(input, output, *op, *root),
        ReduceScatter => group.reduce_scatter_into(input, output, *op, given),
        AllGather => group.all_gather_into(input, output, taken),
        Broadcast => group.broadcast_into(input, output, *root),
        Gather => group.gather_into(input, output, taken, *root),
        Scatter => group.scatter_into(input, output, given, *root),
        AllToAll => group.all_to_all_into(input, given, output, taken),
    }
}
