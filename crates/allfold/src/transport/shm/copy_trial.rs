//! Chooses the process's [`CopyMethod`], by timing each between two ranks of a group that has just
//! formed. That takes about 5 ms, and happens once in a process.
//!
//! The two ranks send messages to and fro through slots that nothing else uses, and either may give
//! up at any time. So the trial cannot hang, fail or change a result, whatever the other rank does.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use allfold_kernels::CopyMethod;

use super::mailbox::{Mailbox, TRIAL_BYTES};
use crate::memory::Span;

/// How long the trial may take, with the wait for the other rank.
const TIME_LIMIT: Duration = Duration::from_millis(20);

/// How often a rank looks for the other's piece before it looks at the clock, and yields its core.
const SPINS: usize = 256;

/// Each round makes one round trip with each method.
const ROUNDS: usize = 3;

/// More than a core's own cache holds, since the methods differ most in how they write such an output.
const MESSAGE_BYTES: usize = 2 << 20;
const PIECE_BYTES: usize = TRIAL_BYTES / 2;

/// What a rank's second flag says if it takes no part in a trial. From here on, it also says which
/// method the rank uses.
const DECLINES: u64 = 1;

static IS_CHOSEN: AtomicBool = AtomicBool::new(false);

/// Selects a method for good, so that no trial follows.
pub(crate) fn impose(method: CopyMethod) {
    IS_CHOSEN.store(true, Ordering::Relaxed);
    method.select();
}

/// All ranks of a host call this, but only those that are `willing` run a trial. A rank whose partner
/// has chosen already takes the partner's method.
pub(crate) fn choose(mailboxes: &[Mailbox], local_rank: usize, is_willing: bool) {
    // Distant ranks are the likeliest to be on different dies, where the methods differ most.
    let half = mailboxes.len() / 2;
    let partner = local_rank.checked_sub(half).unwrap_or(local_rank + half);
    let (own, other) = (&mailboxes[local_rank], &mailboxes[partner]);
    if is_willing && local_rank < 2 * half && !IS_CHOSEN.load(Ordering::Relaxed) {
        let before = CopyMethod::selected();
        let mut trial = Trial {
            own,
            other,
            sends_first: local_rank < half,
            pieces: 0,
            deadline: Instant::now() + TIME_LIMIT,
        };
        impose(trial.run().or_else(|| choice_of(other)).unwrap_or(before));
    }
    own.trial().1[1].raise(DECLINES + CopyMethod::selected() as u64);
}

fn choice_of(mailbox: &Mailbox) -> Option<CopyMethod> {
    let index = mailbox.trial().1[1].get().checked_sub(DECLINES)?;
    CopyMethod::ALL.get(index as usize).copied()
}

struct Trial<'a> {
    own: &'a Mailbox,
    other: &'a Mailbox,
    sends_first: bool,
    /// How many this rank has given or taken.
    pieces: u64,
    deadline: Instant,
}

impl Trial<'_> {
    /// Returns the method with the least time, or `None` if it gives up.
    fn run(&mut self) -> Option<CopyMethod> {
        let mut message = vec![1u8; MESSAGE_BYTES];
        let mut times = CopyMethod::ALL.map(|method| (Duration::MAX, method));
        for _ in 0..ROUNDS {
            for (least, method) in &mut times {
                method.select();
                let start = Instant::now();
                self.round_trip(Span::of_mut(&mut message))?;
                *least = start.elapsed().min(*least);
            }
        }
        times.iter().min_by_key(|(time, _)| time).map(|&(_, method)| method)
    }

    fn round_trip(&mut self, message: Span<'_>) -> Option<()> {
        for is_send in [self.sends_first, !self.sends_first] {
            for at in (0..message.len()).step_by(PIECE_BYTES) {
                self.move_piece(message.part(at, PIECE_BYTES).ok()?, is_send)?;
            }
        }
        Some(())
    }

    fn move_piece(&mut self, piece: Span<'_>, is_send: bool) -> Option<()> {
        let ((own_slots, [own, _]), (their_slots, [theirs, _])) =
            (self.own.trial(), self.other.trial());
        // A sender needs the piece before last to be taken, and a receiver needs this one given.
        let needed = if is_send { self.pieces.saturating_sub(1) } else { self.pieces + 1 };
        let has_come = |_| {
            std::hint::spin_loop();
            theirs.get() >= needed
        };
        while !(0..SPINS).any(has_come) {
            if choice_of(self.other).is_some() || Instant::now() >= self.deadline {
                return None;
            }
            std::thread::yield_now();
        }
        let slots = if is_send { own_slots } else { their_slots };
        let slot = slots.part((self.pieces % 2) as usize * PIECE_BYTES, PIECE_BYTES).ok()?;
        if is_send { piece.copy_into_slot(slot, true) } else { slot.copy_out_of_slot(piece, true) }
            .ok()?;
        self.pieces += 1;
        own.raise(self.pieces);
        Some(())
    }
}
