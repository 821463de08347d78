//! What each of torch's collectives is, in the core's terms. Nothing here makes a call.

use std::cell::RefCell;
use std::ops::Range;

use allfold::bindings::{Collective, Region};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use smallvec::{SmallVec, smallvec};

use super::environment::Environment;
use super::fusion;
use super::method::Form;
use super::tensor::Tensor;
use super::watchers::Watchers;
use crate::arguments::{comparable, whole_numbers};
use crate::array::Shape;
use crate::errors::ConflictError;

/// Tensors that a call treats as one, by their indices in the plan.
#[derive(Default)]
pub(super) struct Operand {
    pub tensors: SmallVec<[usize; 4]>,
    /// Each tensor is cut into so many pieces. The operand has the first piece of each, then the
    /// second, and so on.
    pub rows: usize,
}

/// One collective of the core's.
#[derive(Default)]
pub(super) struct Step {
    pub input: Operand,
    /// It has no tensors if the call is in place.
    pub output: Operand,
    /// Whether the program gave a list, whose tensors may overlap in ways that the core refuses.
    pub has_list: bool,
    pub counts: [Option<Vec<usize>>; 2],
    pub shape: Option<Shape>,
}

pub(super) struct Plan<'a, 'py> {
    pub tensors: Vec<Tensor<'py>>,
    /// A coalesced call has several.
    pub steps: SmallVec<[Step; 1]>,
    pub environment: &'a Environment,
    pub rank: usize,
    size: usize,
    is_queued: bool,
    /// Whether another backend moves the data. The plan then knows no tensor's memory.
    pub is_external: bool,
    /// With these, adding any tensor that they might see is an error.
    watchers: Option<&'a Watchers>,
}

/// One call within a coalesced one: this rank's block, and the tensors with all ranks' blocks.
struct Entry {
    own: usize,
    whole: Range<usize>,
}

impl Operand {
    fn of(tensors: impl IntoIterator<Item = usize>) -> Self {
        Self { tensors: tensors.into_iter().collect(), rows: 1 }
    }

    #[inline]
    pub fn single(tensor: usize) -> Self {
        Self { tensors: smallvec![tensor], rows: 1 }
    }
}

impl<'a, 'py> Plan<'a, 'py> {
    /// An empty plan. `is_queued` says that the program goes on while the call runs.
    #[inline]
    pub fn new(
        environment: &'a Environment,
        (rank, size): (usize, usize),
        is_queued: bool,
        watchers: Option<&'a Watchers>,
    ) -> Self {
        let (tensors, steps) = (Vec::new(), SmallVec::new());
        Self { tensors, steps, environment, rank, size, is_queued, is_external: false, watchers }
    }

    /// Fills the plan from a method's arguments, which have the outputs first.
    pub fn add_collective(
        &mut self,
        (collective, form): (Collective, Form),
        arguments: &[Bound<'py, PyAny>],
        root: usize,
    ) -> PyResult<()> {
        use Collective::*;
        let is_root = self.rank == root;
        match (collective, form, arguments) {
            (AllReduce, Form::SingleCoalesced, [tensors]) => self.all_reduce_coalesced(tensors),
            (AllReduce, _, [tensors]) => self.in_place(only(tensors)?, true, true),
            (Reduce, _, [tensors]) => self.in_place(only(tensors)?, is_root, true),
            (Broadcast, _, [tensors]) => self.in_place(only(tensors)?, !is_root, false),
            (Gather, _, [_, own]) if !is_root => self.in_place(only(own)?, false, true),
            (Scatter, _, [own, _]) if !is_root => self.in_place(only(own)?, true, true),
            (AllGather | Gather, _, [wholes, owns]) => self.blocks(collective, form, owns, wholes),
            (ReduceScatter | Scatter, _, [owns, wholes]) => {
                self.blocks(collective, form, owns, wholes)
            }
            (AllToAll, _, [outputs, inputs]) => self.all_to_all(outputs, inputs),
            (AllToAll, _, [output, input, output_rows, input_rows]) => {
                self.all_to_all_single([input, output], [input_rows, output_rows])
            }
            _ => {
                self.steps.push(Step::default());
                Ok(())
            }
        }?;
        if self.steps.is_empty() {
            return Err(PyValueError::new_err("the list has no tensors"));
        }
        self.check_devices()
    }

    /// What the call's handle gives as its result.
    pub fn result(&self, py: Python<'py>, collective: Collective) -> PyResult<Bound<'py, PyList>> {
        let has_all = matches!(collective, Collective::Reduce | Collective::Broadcast);
        let tensors = self.tensors.iter().filter(|tensor| has_all || tensor.is_written);
        let result = PyList::empty(py);
        tensors.into_iter().try_for_each(|tensor| result.append(&tensor.object))?;
        Ok(result)
    }

    /// Returns the tensor's index.
    pub fn add(&mut self, tensor: Bound<'py, PyAny>, is_written: bool) -> PyResult<usize> {
        if let Some(watchers) = self.watchers
            && (!self.environment.is_plain(&tensor) || watchers.needs_gradient(&tensor)?)
            && watchers.would_see(&tensor)?
        {
            return Err(PyValueError::new_err("the tensor needs the dispatcher"));
        }
        self.tensors.push(match self.is_external {
            true => Tensor::external(tensor, is_written)?,
            false => Tensor::of(self.environment, tensor, is_written, self.is_queued)?,
        });
        Ok(self.tensors.len() - 1)
    }

    /// Adds a list with a tensor for each rank.
    fn add_blocks(&mut self, blocks: Items<'py>, is_written: bool) -> PyResult<Range<usize>> {
        let (first, count, size) = (self.tensors.len(), blocks.len(), self.size);
        if count != size {
            return Err(PyValueError::new_err(format!(
                "the list has {count} tensors, but the group has {size} ranks"
            )));
        }
        blocks.into_iter().try_for_each(|block| self.add(block, is_written).map(drop))?;
        Ok(first..first + count)
    }

    /// `None` if the blocks are equal.
    fn counts(&self, blocks: Range<usize>) -> Option<Vec<usize>> {
        let mut counts = self.tensors[blocks].iter().map(Tensor::count);
        let (all, first) = (counts.clone(), counts.next());
        counts.any(|count| Some(count) != first).then(|| all.collect())
    }

    fn shape_of(&self, tensor: usize) -> Option<Shape> {
        comparable(self.tensors[tensor].shape().iter().copied())
    }

    fn in_place(
        &mut self,
        data: Bound<'py, PyAny>,
        is_written: bool,
        has_shape: bool,
    ) -> PyResult<()> {
        let data = self.add(data, is_written)?;
        let shape = has_shape.then(|| self.shape_of(data)).flatten();
        self.steps.push(Step { input: Operand::single(data), shape, ..Step::default() });
        Ok(())
    }

    fn all_reduce_coalesced(&mut self, tensors: &Bound<'py, PyAny>) -> PyResult<()> {
        items(tensors).into_iter().try_for_each(|tensor| self.add(tensor, true).map(drop))?;
        self.refuse_overlaps(|tensor| tensor, true)?;
        for batch in fusion::batches(&self.tensors.iter().collect::<Vec<_>>(), 1, true)? {
            let shape = match batch.entries[..] {
                [alone] => self.shape_of(alone),
                _ => Some(batch.shape),
            };
            let has_list = batch.entries.len() > 1;
            let input = Operand::of(batch.entries);
            self.steps.push(Step { input, has_list, shape, ..Step::default() });
        }
        Ok(())
    }

    /// For the calls in which one side is this rank's block, and the other has all ranks' blocks.
    fn blocks(
        &mut self,
        collective: Collective,
        form: Form,
        owns: &Bound<'py, PyAny>,
        wholes: &Bound<'py, PyAny>,
    ) -> PyResult<()> {
        let is_listed = matches!(form, Form::Listed | Form::ListedCoalesced);
        let (owns, gathers) = (items(owns), !collective.cuts_input());
        let mut wholes: SmallVec<[Items<'py>; 1]> = items(wholes).iter().map(items).collect();
        if form == Form::ListedCoalesced {
            wholes = transposed(&wholes, owns.len())?;
        }
        if wholes.len() != owns.len() {
            let [inputs, outputs] = in_order(gathers, owns.len(), wholes.len());
            let message = format!("there are {inputs} inputs, but {outputs} outputs");
            return Err(PyValueError::new_err(message));
        }
        let mut entries = SmallVec::<[Entry; 1]>::new();
        for (own, mut whole) in owns.into_iter().zip(wholes) {
            let own = self.add(own, !gathers)?;
            let whole = match is_listed {
                true => self.add_blocks(whole, gathers)?,
                false => self.add(only_of(&mut whole)?, gathers).map(|it| it..it + 1)?,
            };
            entries.push(Entry { own, whole });
        }
        if let [entry] = &entries[..] {
            self.steps.push(self.step_alone(collective, entry, is_listed));
            return Ok(());
        }
        let tensors_each = self.tensors.len() / entries.len().max(1);
        self.refuse_overlaps(|tensor| tensor / tensors_each, false)?;
        let owns: Vec<_> = entries.iter().map(|entry| &self.tensors[entry.own]).collect();
        // Otherwise each goes alone, so that the core checks it or refuses it.
        let mut are_even = !collective.has_root();
        for entry in &entries {
            are_even &= self.is_even(entry, is_listed)?;
        }
        for batch in fusion::batches(&owns, self.size, are_even)? {
            let fused: Vec<_> = batch.entries.iter().map(|&index| &entries[index]).collect();
            self.steps.push(match fused[..] {
                [entry] => self.step_alone(collective, entry, is_listed),
                _ => self.step_fused(gathers, &fused, is_listed, batch.shape),
            });
        }
        Ok(())
    }

    fn step_alone(&self, collective: Collective, entry: &Entry, is_listed: bool) -> Step {
        let blocks = &self.tensors[entry.whole.clone()];
        // The ranks must agree on a shape, unless a list that all of them give says that theirs differ.
        let has_shape =
            collective.has_root() || blocks.iter().all(|it| it.shape() == blocks[0].shape());
        let counts = is_listed.then(|| self.counts(entry.whole.clone())).flatten();
        let (own, whole) = (Operand::single(entry.own), Operand::of(entry.whole.clone()));
        let [input, output] = in_order(!collective.cuts_input(), own, whole);
        let shape = has_shape.then(|| self.shape_of(entry.own)).flatten();
        Step { input, output, has_list: is_listed, counts: [counts.clone(), counts], shape }
    }

    /// A rank's block of the step is its blocks of all the entries.
    fn step_fused(&self, gathers: bool, entries: &[&Entry], is_listed: bool, shape: Shape) -> Step {
        let nth_blocks = |nth: usize| entries.iter().map(move |entry| entry.whole.start + nth);
        let whole = match is_listed {
            true => Operand::of((0..self.size).flat_map(nth_blocks)),
            false => Operand { rows: self.size, ..Operand::of(nth_blocks(0)) },
        };
        let own = Operand::of(entries.iter().map(|entry| entry.own));
        let [input, output] = in_order(gathers, own, whole);
        Step { input, output, has_list: true, counts: [None, None], shape: Some(shape) }
    }

    /// Whether the entry's whole has a block like its own for each rank.
    fn is_even(&self, entry: &Entry, is_listed: bool) -> PyResult<bool> {
        let (own, wholes) = (&self.tensors[entry.own], &self.tensors[entry.whole.clone()]);
        let dtype = |tensor: &Tensor<'py>| tensor.object.getattr(intern!(own.object.py(), "dtype"));
        let (own_dtype, count) = (dtype(own)?, own.count() * if is_listed { 1 } else { self.size });
        for whole in wholes {
            if whole.count() != count
                || whole.shape() != wholes[0].shape()
                || !dtype(whole)?.is(&own_dtype)
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn all_to_all(
        &mut self,
        outputs: &Bound<'py, PyAny>,
        inputs: &Bound<'py, PyAny>,
    ) -> PyResult<()> {
        let sides =
            [self.add_blocks(items(inputs), false)?, self.add_blocks(items(outputs), true)?];
        let counts = sides.clone().map(|blocks| self.counts(blocks));
        let [input, output] = sides.map(Operand::of);
        self.steps.push(Step { input, output, has_list: true, counts, shape: None });
        Ok(())
    }

    fn all_to_all_single(
        &mut self,
        tensors: [&Bound<'py, PyAny>; 2],
        rows: [&Bound<'py, PyAny>; 2],
    ) -> PyResult<()> {
        let mut counts = [None, None];
        for side in 0..2 {
            let index = self.add(tensors[side].clone(), side == 1)?;
            let (shape, size) = (self.tensors[index].shape(), self.size);
            if rows[side].is_truthy()? {
                let row: usize = shape.iter().skip(1).product();
                let rows = whole_numbers(rows[side], "a split size")?;
                counts[side] = Some(rows.iter().map(|rows| rows.saturating_mul(row)).collect());
            } else if let Some(rows) = shape.first().filter(|&rows| rows % size != 0) {
                let message = format!("{rows} rows do not split evenly over {size} ranks");
                return Err(PyValueError::new_err(message));
            }
        }
        let [input, output] = [0, 1].map(Operand::single);
        self.steps.push(Step { input, output, counts, ..Step::default() });
        Ok(())
    }

    /// The entries of a coalesced call run in no set order, so none may touch what another writes.
    /// But if `may_repeat`, the very same elements may be listed again, as tied weights are. Each
    /// such entry then gets a copy, so that they are reduced only once.
    fn refuse_overlaps(
        &mut self,
        entry_of: impl Fn(usize) -> usize,
        may_repeat: bool,
    ) -> PyResult<()> {
        let (tensors, repeated) = (&self.tensors, RefCell::new(Vec::new()));
        let conflict = |(a, ours): (usize, &Region), (b, theirs): (usize, &Region)| {
            if may_repeat && ours.is_part_of(theirs, 0) && theirs.is_part_of(ours, 0) {
                repeated.borrow_mut().extend([a, b]);
                return false;
            }
            entry_of(a) != entry_of(b) && (tensors[a].is_written || tensors[b].is_written)
        };
        let regions =
            tensors.iter().enumerate().filter_map(|(index, it)| Some((index, it.region()?)));
        if let Some(pair) = Region::find_overlap(regions.map(|it| (it.1, it)), conflict) {
            let [a, b] = pair.map(|(index, _)| entry_of(index));
            let (first, second) = (a.min(b), a.max(b));
            let message = format!("entries {first} and {second} of the list overlap in memory");
            return Err(ConflictError::new_err(message));
        }
        repeated.take().into_iter().for_each(|index| self.tensors[index].needs_copy = true);
        Ok(())
    }

    fn check_devices(&self) -> PyResult<()> {
        let is_on_host = |it: &Tensor<'_>| it.array().is_some_and(|it| !it.is_on_cuda);
        if self.tensors.len() > 1 && !self.is_external && !self.tensors.iter().all(is_on_host) {
            let objects: Vec<_> = self.tensors.iter().map(|tensor| &tensor.object).collect();
            self.environment.help(objects[0].py(), "check_devices", (objects,))?;
        }
        Ok(())
    }
}

/// The input and the output, from this rank's block and the whole.
fn in_order<T>(gathers: bool, own: T, whole: T) -> [T; 2] {
    if gathers { [own, whole] } else { [whole, own] }
}

pub(super) type Items<'py> = SmallVec<[Bound<'py, PyAny>; 4]>;

/// The items of a list or a tuple. Anything else is its own only item.
#[inline]
pub(super) fn items<'py>(given: &Bound<'py, PyAny>) -> Items<'py> {
    let mut items = Items::new();
    if let Ok(list) = given.cast::<PyList>() {
        list.iter().for_each(|item| items.push(item));
    } else if let Ok(tuple) = given.cast::<PyTuple>() {
        items.extend(tuple.iter());
    } else {
        items.push(given.clone());
    }
    items
}

/// Torch passes a list with an item for each device of the process.
#[inline]
pub(super) fn only<'py>(given: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    only_of(&mut items(given))
}

#[inline]
fn only_of<'py>(items: &mut Items<'py>) -> PyResult<Bound<'py, PyAny>> {
    let count = items.len();
    items
        .pop()
        .filter(|_| count == 1)
        .ok_or_else(|| PyValueError::new_err(format!("expected a list with one item, not {count}")))
}

/// Turns a list of outputs for each rank into a list for each input.
fn transposed<'py>(by_rank: &[Items<'py>], inputs: usize) -> PyResult<SmallVec<[Items<'py>; 1]>> {
    if by_rank.iter().any(|outputs| outputs.len() != inputs) {
        let message = format!("each rank's output list must have {inputs} tensors, as the input");
        return Err(PyValueError::new_err(message));
    }
    Ok((0..inputs).map(|index| by_rank.iter().map(|it| it[index].clone()).collect()).collect())
}
