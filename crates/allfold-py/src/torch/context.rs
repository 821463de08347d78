//! What the calls of one torch group share, and the steps that collectives and transfers both take.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use allfold::bindings::Collective;
use pyo3::prelude::*;
use pyo3::types::PyList;
use smallvec::SmallVec;

use super::environment::Environment;
use super::open::{Borrows, OpenCall, OpenCalls, Role};
use super::operands::StepMemory;
use super::order::Order;
use super::plan::Plan;
use super::staging::{self, Copies};
use super::watchers::Watchers;
use super::writes::Snapshot;
use crate::group::Group;

pub(super) type Object<'py> = Bound<'py, PyAny>;
pub(super) type Steps<'a> = SmallVec<[StepMemory<'a>; 1]>;

pub(super) struct Context {
    pub group: Py<Group>,
    pub environment: Py<Environment>,
    pub open: OpenCalls,
    pub order: Arc<Order>,
    /// While torch coalesces calls, it gets their handles.
    pub collected: Mutex<Option<Py<PyList>>>,
    count: AtomicU64,
}

impl Context {
    pub fn new(py: Python<'_>, group: Py<Group>, environment: Py<Environment>) -> Self {
        let (open, collected, count) = Default::default();
        let order = Order::new(environment.clone_ref(py));
        Self { group, environment, open, order, collected, count }
    }

    /// How many of torch's collectives the group has made.
    #[inline]
    pub fn count(&self) -> u64 {
        self.count.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn plan<'a, 'py>(
        &'a self,
        is_queued: bool,
        watchers: Option<&'a Watchers>,
    ) -> Plan<'a, 'py> {
        let group = &self.group.get().inner;
        Plan::new(self.environment.get(), (group.rank(), group.size()), is_queued, watchers)
    }

    #[inline]
    pub fn count_one(&self) {
        // Not an atomic addition, which would cost more: the GIL orders these.
        self.count.store(self.count() + 1, Ordering::Relaxed);
    }

    /// Finds the memory of each step, and makes the copies that it needs.
    #[inline]
    pub fn prepare<'a, 'py>(
        &self,
        py: Python<'py>,
        collective: Collective,
        plan: &'a Plan<'_, 'py>,
        steps: &mut Steps<'a>,
    ) -> PyResult<Option<Copies>> {
        plan.steps.iter().for_each(|step| steps.push(StepMemory::of(plan, collective, step)));
        staging::prepare(plan, steps, self.group.bind(py), || self.open.last_collective())
    }

    #[inline]
    pub fn snapshots(&self, plan: &Plan<'_, '_>) -> PyResult<Borrows> {
        let mut borrows = Borrows::default();
        for tensor in &plan.tensors {
            Snapshot::of(self.environment.get(), tensor)?
                .into_iter()
                .for_each(|it| borrows.snapshots.push(it));
        }
        Ok(borrows)
    }

    /// Lists a call that was just queued among the open ones.
    #[inline]
    pub fn list_as_open<'py>(
        &self,
        py: Python<'py>,
        (work, role): (allfold::Work, Role),
        plan: &Plan<'_, 'py>,
        mut borrows: Borrows,
        copies: Option<Copies>,
    ) -> PyResult<Arc<OpenCall>> {
        if let Some(copies) = copies {
            let group = self.group.bind(py);
            borrows.staged = Some(copies.after(&work, role == Role::Collective, plan, group)?);
        }
        let call = self.open.add(work, role, borrows);
        call.map_err(|error| self.group.get().exceptions.of(py, &error))
    }

    /// See [`OpenCalls::close_up_to`].
    #[inline]
    pub fn close_up_to(&self, py: Python<'_>, seen: Option<&OpenCall>) -> PyResult<()> {
        self.open.close_up_to(py, seen, self.environment.get())
    }
}
