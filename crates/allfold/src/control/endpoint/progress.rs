//! The progress thread: it runs the async calls that nobody is waiting for, and wakes the threads
//! that sleep on a socket.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::control::registry::Registry;
use crate::runtime::group::GroupRuntime;
use crate::runtime::op_queue::Advance;
use crate::sync::{Ordering, fence};

/// While the program makes async calls and waits for each at once, this thread is not woken for
/// them. It looks this often for one that was not waited for after all.
const DOZE: Duration = Duration::from_millis(1);

/// Dozes in a row without news, after which it sleeps until it is woken.
const DOZES: u32 = 8;

/// How long it keeps looking at a stuck call. Short, as the core is probably wanted for computing.
const PATIENCE: Duration = Duration::from_micros(20);

pub(crate) fn progress(registry: &Registry) {
    let context = &*registry.context;
    let Some(doorbell) = context.me.doorbell() else { return };
    let mut runtimes = Vec::new();
    let (mut last_move, mut dozes_left) = (Instant::now(), 0);
    while !registry.is_closing.load(Ordering::Acquire) {
        if context.has_news.swap(false, Ordering::SeqCst) {
            dozes_left = DOZES;
        }
        context.reactor.sweep();
        runtimes.clone_from(&registry.table.lock().runtimes);
        match advance_all(&runtimes) {
            Advance::Moved => {
                last_move = Instant::now();
                continue;
            }
            Advance::Stuck if last_move.elapsed() < PATIENCE.min(context.settings.spin) => {
                std::thread::yield_now();
                continue;
            }
            _ => {}
        }
        runtimes
            .iter()
            .flat_map(|runtime| runtime.op_queues())
            .for_each(|op_queue| op_queue.listen_in_background());
        if advance_all(&runtimes) == Advance::Moved {
            continue;
        }
        let op_queues = runtimes.iter().flat_map(|runtime| runtime.op_queues());
        if op_queues.filter(|op_queue| op_queue.listen_to_sockets()).count() > 0 {
            dozes_left = dozes_left.max(1);
        }
        let polls = runtimes
            .iter()
            .flat_map(|runtime| runtime.op_queues())
            .any(|op_queue| op_queue.awaits_device());
        runtimes.clear();
        if polls {
            doorbell.wait(&context.reactor, Some((last_move.elapsed() / 32).clamp(PATIENCE, DOZE)));
            continue;
        }
        if dozes_left > 0 {
            dozes_left -= 1;
            doorbell.wait(&context.reactor, Some(DOZE));
            continue;
        }
        context.is_asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        if !context.has_news.load(Ordering::Relaxed) {
            doorbell.wait(&context.reactor, None);
        }
        context.is_asleep.store(false, Ordering::Relaxed);
    }
}

fn advance_all(runtimes: &[Arc<GroupRuntime>]) -> Advance {
    let op_queues = runtimes.iter().flat_map(|runtime| runtime.op_queues());
    op_queues.fold(Advance::Done, |all, op_queue| match (all, op_queue.advance_in_background()) {
        (Advance::Moved, _) | (_, Advance::Done) => all,
        (_, one) => one,
    })
}
