//! Times one call for the flight recorder. It reads the clock when it starts, when it stops, and
//! when the rank that the call waits for changes.

use super::flight_recorder::FlightRecorder;
use super::format::{State, Timing};
use super::subject::Subject;

#[derive(Default)]
pub(crate) struct Stopwatch {
    start_ns: Option<u64>,
    awaited: Option<usize>,
    awaited_since_ns: u64,
    waited_ns: u64,
    /// The length and the rank of the longest wait so far.
    longest: Option<(u64, usize)>,
}

impl Stopwatch {
    /// Records a call that had ended as running again, from its first start. If the recorder has
    /// dropped the call, this returns `None`.
    pub fn resume(recorder: &FlightRecorder, subject: Subject) -> Option<Self> {
        let (start_ns, waited_ns, rank) =
            recorder.rings[subject.class as usize].times_of(subject.number)?;
        let longest = rank.map(|rank| (waited_ns, rank));
        let mut stopwatch =
            Self { start_ns: Some(start_ns), waited_ns, longest, ..Self::default() };
        stopwatch.note(recorder, subject, State::Running, None);
        Some(stopwatch)
    }

    #[inline]
    pub fn is_running(&self) -> bool {
        self.start_ns.is_some()
    }

    /// Starts the stopwatch if it is not running, and notes which rank the call waits for now.
    #[inline]
    pub fn run(&mut self, recorder: &FlightRecorder, subject: Subject, awaited: Option<usize>) {
        if !self.is_running() || self.awaited != awaited {
            self.note(recorder, subject, State::Running, awaited);
        }
    }

    /// Counts the time since the last note as a wait for `rank`, if the stopwatch is running.
    pub fn charge(&mut self, recorder: &FlightRecorder, subject: Subject, rank: usize) {
        if self.is_running() && self.awaited.replace(rank) != Some(rank) {
            self.note(recorder, subject, State::Running, Some(rank));
        }
    }

    /// Notes the call's end. It is then ready for another call.
    #[inline]
    pub fn stop(&mut self, recorder: &FlightRecorder, subject: Subject, is_ok: bool) {
        if is_ok && !self.is_running() {
            return recorder.note_brief(subject);
        }
        self.note(recorder, subject, if is_ok { State::Done } else { State::Failed }, None);
        *self = Self::default();
    }

    fn note(
        &mut self,
        recorder: &FlightRecorder,
        subject: Subject,
        state: State,
        awaited: Option<usize>,
    ) {
        let now_ns = recorder.read_clock();
        if let Some(rank) = self.awaited {
            let waited_ns = now_ns.saturating_sub(self.awaited_since_ns);
            recorder.waits.lock().add(subject.class, rank, waited_ns, now_ns);
            self.waited_ns += waited_ns;
            self.longest = self.longest.max(Some((waited_ns, rank)));
        }
        (self.awaited, self.awaited_since_ns) = (awaited, now_ns);
        let waited_for = awaited.or(self.longest.map(|(_, rank)| rank));
        let timing = Timing { end_ns: now_ns, waited_ns: self.waited_ns, waited_for };
        let start_ns = *self.start_ns.get_or_insert(now_ns);
        recorder.rings[subject.class as usize].write(subject, state, start_ns, Some(timing));
    }
}
