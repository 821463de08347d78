//! The table of a group's open *external* calls: those whose data another library moves, such as
//! NCCL. allfold compares their signatures, and is then told how far each has got.

use std::collections::BTreeMap;
use std::time::Duration;

use allfold_proto::call::Signature;

use crate::record::{FlightRecorder, Stopwatch, Subject};

/// Identifies an open external call within its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum ExternalId {
    /// By its sequence number.
    Collective(u64),
    /// A send or a receive, by a number of this rank's.
    Transfer(u64),
}

impl ExternalId {
    pub fn sequence_number(self) -> Option<u64> {
        if let Self::Collective(seq) = self { Some(seq) } else { None }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum ExternalKind {
    Collective(Signature),
    Transfer { is_send: bool, peer: usize },
}

/// One open call, as the watch thread sees it.
#[derive(Clone, Copy)]
pub(crate) struct ExternalCall {
    pub id: ExternalId,
    pub kind: ExternalKind,
    /// Replaces the group's.
    pub timeout: Option<Duration>,
    /// Whether this rank's device has done all that comes before the call.
    pub is_reached: bool,
    /// How long it has been the oldest open call of its kind.
    pub age: Duration,
}

/// An error of the other library's. It becomes the verdict only if nothing else explains it.
pub(crate) struct ExternalFailure {
    /// Completes "rank 2 (host b, pid 4711) ...".
    pub what: String,
    /// Whether it is certainly this rank's own trouble.
    pub is_own: bool,
}

#[derive(Default)]
pub(crate) struct ExternalCalls {
    open: BTreeMap<ExternalId, (ExternalCall, Option<Stopwatch>)>,
    transfers_opened: u64,
    /// The open collectives up to this number have had their stopwatches started.
    recorded_up_to: u64,
    pub failure: Option<ExternalFailure>,
    /// How long there has been a failure, or a lost member while calls were open.
    pub troubled_for: Duration,
}

impl ExternalCall {
    fn subject(&self) -> Option<Subject> {
        match (self.id, self.kind) {
            (ExternalId::Collective(seq), ExternalKind::Collective(signature)) => {
                Some(Subject::collective(seq, signature))
            }
            _ => None,
        }
    }
}

impl ExternalCalls {
    /// `seq` is the number of a collective.
    pub fn open(
        &mut self,
        seq: Option<u64>,
        kind: ExternalKind,
        timeout: Option<Duration>,
    ) -> ExternalId {
        self.transfers_opened += u64::from(seq.is_none());
        let id = seq.map_or(ExternalId::Transfer(self.transfers_opened), ExternalId::Collective);
        let call = ExternalCall { id, kind, timeout, is_reached: false, age: Duration::ZERO };
        self.open.insert(id, (call, None));
        id
    }

    /// Returns whether the call had been reached before.
    pub fn reach(&mut self, id: ExternalId) -> bool {
        self.open
            .get_mut(&id)
            .is_some_and(|(call, _)| std::mem::replace(&mut call.is_reached, true))
    }

    pub fn end(&mut self, recorder: &FlightRecorder, id: ExternalId) {
        if let Some((call, Some(mut stopwatch))) = self.open.remove(&id)
            && let Some(subject) = call.subject().filter(|&it| recorder.keeps(it))
        {
            stopwatch.stop(recorder, subject, true);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn has_collective_up_to(&self, seq: u64) -> bool {
        self.open.range(..=ExternalId::Collective(seq)).next().is_some()
    }

    /// Adds `older` to the age of the oldest collective up to `matched`, and of the oldest transfer,
    /// and returns the two.
    pub fn oldest(&mut self, matched: u64, older: Duration) -> [Option<ExternalCall>; 2] {
        use ExternalId::*;
        [Collective(0)..=Collective(matched), Transfer(0)..=Transfer(u64::MAX)].map(|ids| {
            let (call, _) = self.open.range_mut(ids).next()?.1;
            call.age += older;
            Some(*call)
        })
    }

    /// The flight recorder takes a collective for done once its signatures have matched. This
    /// corrects that for those up to `matched` that are still open.
    pub fn record_as_running(&mut self, recorder: &FlightRecorder, matched: u64) {
        if matched <= self.recorded_up_to {
            return;
        }
        let first = std::mem::replace(&mut self.recorded_up_to, matched) + 1;
        let ids = ExternalId::Collective(first)..=ExternalId::Collective(matched);
        for (_, (call, stopwatch)) in self.open.range_mut(ids) {
            *stopwatch = call.subject().and_then(|subject| Stopwatch::resume(recorder, subject));
        }
    }

    /// Records the rank that a running collective waits for now.
    pub fn record_wait(&mut self, recorder: &FlightRecorder, id: ExternalId, rank: Option<usize>) {
        if let Some((call, Some(stopwatch))) = self.open.get_mut(&id)
            && let Some(subject) = call.subject().filter(|&it| recorder.keeps(it))
        {
            stopwatch.run(recorder, subject, rank);
        }
    }

    pub fn record_as_failed(&mut self, recorder: &FlightRecorder, matched: u64) {
        self.record_as_running(recorder, matched);
        for (call, stopwatch) in self.open.values_mut() {
            if let Some(mut stopwatch) = stopwatch.take()
                && let Some(subject) = call.subject().filter(|&it| recorder.keeps(it))
            {
                stopwatch.stop(recorder, subject, false);
            }
        }
    }
}
