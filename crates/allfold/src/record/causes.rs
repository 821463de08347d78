//! Remembers which faults are on record, so that one fault that fails many groups leaves one file,
//! and not one for each group.

use std::collections::VecDeque;

use allfold_proto::membership::VerdictKind;

use super::directory::FileName;
use super::flight_recorder::{FlightRecorder, VerdictCause};

const MOST_REMEMBERED: usize = 64;

/// The latest causes that are on record, newest first.
#[derive(Default)]
pub(super) struct Causes(VecDeque<Recorded>);

struct Recorded {
    cause: VerdictCause,
    file: FileName,
    since_ns: u64,
}

impl Causes {
    /// The file to write for this group, or `None` if its verdict is on record. A cause that no
    /// call had returned is written once more when one does, since that call says the most.
    pub fn file_for(&mut self, flight_recorder: &FlightRecorder) -> Option<FileName> {
        let file = FileName::new(&flight_recorder.id(), flight_recorder.rank);
        // A mismatch concerns only the group in which it happened.
        let Some(cause) = flight_recorder.cause().filter(|it| it.kind != VerdictKind::Mismatch)
        else {
            return Some(file);
        };
        // A member dies only once. Other faults may pass, and happen again.
        let last_healthy_ns =
            if cause.kind == VerdictKind::Dead { 0 } else { flight_recorder.last_healthy_ns() };
        let is_the_same = |earlier: &&mut Recorded| {
            earlier.cause.kind == cause.kind
                && cause.culprits.iter().all(|id| earlier.cause.culprits.contains(id))
                && last_healthy_ns < earlier.since_ns
        };
        if let Some(earlier) = self.0.iter_mut().find(is_the_same) {
            let adds_a_call = cause.has_failed_a_call && !earlier.cause.has_failed_a_call;
            earlier.cause.has_failed_a_call |= adds_a_call;
            return adds_a_call.then(|| earlier.file.clone());
        }
        self.0.truncate(MOST_REMEMBERED - 1);
        self.0.push_front(Recorded {
            cause,
            file: file.clone(),
            since_ns: flight_recorder.read_clock(),
        });
        Some(file)
    }
}
