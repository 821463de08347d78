//! A collective in the queue. It holds all of its arguments, so that any thread may run it.

use std::sync::{Arc, OnceLock};

use allfold_proto::call::Checked;

use crate::error::Result;
use crate::memory::operands::Operands;
use crate::memory::task::Task;
use crate::memory::{LentSpan, Span};

pub(super) struct Queued {
    pub seq: u64,
    pub call: Checked,
    pub tables: Vec<u64>,
    pub origin: Origin,
    pub has_started: bool,
}

pub(super) enum Origin {
    Async(Task),
    /// A blocking call whose thread may be suspended by its interrupt check.
    Blocking {
        input: LentSpan,
        output: LentSpan,
        outcome: Arc<OnceLock<Result<()>>>,
    },
    /// It stands in for a call that this rank will not make, so that the peers hear of it.
    Refusal,
}

impl Queued {
    pub fn new(seq: u64, call: Checked, tables: Vec<u64>, origin: Origin) -> Box<Self> {
        // It is large, and changes hands at every poll.
        Box::new(Self { seq, call, tables, origin, has_started: false })
    }
}

impl Origin {
    pub fn task(&self) -> Option<&Task> {
        if let Self::Async(task) = self { Some(task) } else { None }
    }

    pub fn task_mut(&mut self) -> Option<&mut Task> {
        if let Self::Async(task) = self { Some(task) } else { None }
    }

    pub fn operands(&self) -> Operands<'_> {
        let [input, output] = match self {
            Self::Async(task) => [task.input(), task.output()],
            Self::Blocking { input, output, .. } => [input.span(), output.span()],
            Self::Refusal => [Span::EMPTY; 2],
        };
        Operands { input, output }
    }

    /// Gives the call's memory back, with its outcome.
    pub fn finish(self, result: Result<()>) {
        match self {
            Self::Async(task) => task.finish(result),
            Self::Blocking { outcome, .. } => _ = outcome.set(result),
            Self::Refusal => {}
        }
    }
}
