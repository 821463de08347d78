//! Which seeds a test runs, and how a failure names its own.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

fn variable(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is a number")))
}

/// Runs `TEST_CASES` seeds, or else `quick` of them, from `TEST_SEED` on.
pub(super) fn for_each_seed(quick: u64, case: impl FnMut(&mut Rng)) {
    run_seeds(variable("TEST_CASES").unwrap_or(quick), case);
}

/// For a case that is too slow to repeat.
pub(super) fn for_one_seed(case: impl FnMut(&mut Rng)) {
    run_seeds(1, case);
}

fn run_seeds(count: u64, mut case: impl FnMut(&mut Rng)) {
    let first = variable("TEST_SEED").unwrap_or(1);
    for seed in first..first + count {
        let outcome = catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed))));
        assert!(outcome.is_ok(), "repeat this with TEST_SEED={seed} TEST_CASES=1");
    }
}

pub(super) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// From 1 to `most`, with every order of magnitude as likely as the next.
pub(super) fn any_magnitude(rng: &mut Rng, most: usize) -> usize {
    (((most + 1) as f64).powf(rng.f64()) as usize).clamp(1, most.max(1))
}
