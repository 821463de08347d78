//! Remembers which faults are on record, so that one fault that fails many groups leaves one file,
//! and not one for each group.

use std::collections::VecDeque;

use allfold_proto::membership::{MemberId, Verdict, VerdictKind};

use super::directory::file_name;
use super::flight_recorder::FlightRecorder;

const MOST_REMEMBERED: usize = 64;

/// The latest causes that are on record, newest first.
#[derive(Default)]
pub(super) struct Causes(VecDeque<Recorded>);

struct Recorded {
    kind: VerdictKind,
    culprits: Vec<MemberId>,
    /// Whether the record names a call that returned the verdict.
    has_call: bool,
    file: String,
    since_ns: u64,
}

impl Causes {
    /// The file to write for this group, or `None` if its verdict is on record. A cause that no
    /// call had returned is written once more when one does, since that call says the most.
    pub fn file_for(&mut self, recorder: &FlightRecorder) -> Option<String> {
        let (file, noted) =
            (file_name(&recorder.id(), recorder.rank), recorder.verdict.lock().clone());
        // A mismatch concerns only the group in which it happened.
        let Some(noted) = noted.filter(|it| it.verdict.kind != VerdictKind::Mismatch) else {
            return Some(file);
        };
        let (Verdict { kind, culprits, .. }, has_call) =
            (noted.verdict, noted.failed_call.is_some());
        // A member dies only once. Other faults may pass, and happen again.
        let healthy_ns = if kind == VerdictKind::Dead { 0 } else { recorder.last_healthy_ns() };
        let is_the_same = |earlier: &&mut Recorded| {
            earlier.kind == kind
                && culprits.iter().all(|id| earlier.culprits.contains(id))
                && healthy_ns < earlier.since_ns
        };
        if let Some(earlier) = self.0.iter_mut().find(is_the_same) {
            let adds_a_call = has_call && !earlier.has_call;
            earlier.has_call |= has_call;
            return adds_a_call.then(|| earlier.file.clone());
        }
        self.0.truncate(MOST_REMEMBERED - 1);
        let since_ns = recorder.read_clock();
        self.0.push_front(Recorded { kind, culprits, has_call, file: file.clone(), since_ns });
        Some(file)
    }
}
