//! Trains a small byte-level language model on a text file, data-parallel.
//!
//! ```text
//! cargo build --release --workspace --bins --examples
//! target/release/allfold run -n 4 -- target/release/examples/train FILE [STEPS]
//! ```
//!
//! Every rank holds the whole model and works on its share of each batch. One all-reduce a step
//! gives every rank the same gradient, bit for bit, so their weights never drift apart.

mod adam;
mod model;

use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::process::ExitCode;
use std::{env, fs};

use allfold::{Group, Op};
use fastrand::Rng;

use crate::adam::Adam;
use crate::model::{CONTEXT, Model};

/// Examples in a step, over all ranks.
const BATCH: usize = 128;
const DEFAULT_STEPS: usize = 2000;
const SAMPLE_BYTES: usize = 200;
const SEED: u64 = 1;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("train: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let (text, steps) = read_arguments()?;
    let group = Group::from_env()?;
    let model = train(&group, &text, steps)?;

    if group.rank() == 0 {
        let sample = model.continue_text(&text[..CONTEXT], SAMPLE_BYTES, &mut Rng::with_seed(SEED));
        writeln!(io::stdout(), "sample {:?}", String::from_utf8_lossy(&sample))?;
    }
    let mut checksum = DefaultHasher::new();
    for weight in &model.weights {
        checksum.write_u32(weight.to_bits());
    }
    writeln!(io::stdout(), "checksum {:016x}", checksum.finish())?;
    Ok(group.shutdown()?)
}

fn train(group: &Group, text: &[u8], steps: usize) -> Result<Model> {
    // Every rank starts from rank 0's weights.
    let mut model = Model::random(&mut Rng::with_seed(SEED + group.rank() as u64));
    group.broadcast(&mut model.weights, 0)?;

    let mut optimizer = Adam::new(model.weights.len());
    let mut gradient = vec![0.0; model.weights.len()];
    let mut rng = Rng::with_seed(SEED);
    for step in 1..=steps {
        // All ranks draw the same batch, so the number of ranks doesn't change what is learned.
        let starts = [(); BATCH].map(|()| rng.usize(..text.len() - CONTEXT));
        let mut loss = [0.0];
        gradient.fill(0.0);
        for &start in starts.iter().skip(group.rank()).step_by(group.size()) {
            let (context, next) = (&text[start..start + CONTEXT], text[start + CONTEXT]);
            loss[0] += model.add_gradient(context, next, &mut gradient);
        }

        // The sum over all ranks' examples, divided by their number.
        let batch_mean = Op::PremulSum(1.0 / BATCH as f64);
        group.all_reduce(&mut gradient, batch_mean)?;
        optimizer.step(&mut model.weights, &gradient);

        if step == 1 || step == steps || step.is_multiple_of(steps.div_ceil(10)) {
            group.reduce(&mut loss, batch_mean, 0)?;
            if group.rank() == 0 {
                writeln!(io::stdout(), "step {step:>5}  loss {:.4}", loss[0])?;
            }
        }
    }
    Ok(model)
}

/// Returns the text and the number of steps.
fn read_arguments() -> Result<(Vec<u8>, usize)> {
    let args: Vec<_> = env::args_os().skip(1).collect();
    let (path, steps) = match &args[..] {
        [path] => (path, Some(DEFAULT_STEPS)),
        [path, steps] => (path, steps.to_str().and_then(|steps| steps.parse().ok())),
        _ => return Err("usage: train FILE [STEPS]".into()),
    };
    let steps = steps.filter(|&steps| steps > 0).ok_or("STEPS must be a positive whole number")?;
    let text = fs::read(path).map_err(|error| format!("cannot read {path:?}: {error}"))?;
    if text.len() <= CONTEXT {
        return Err(format!("{path:?} is too short: it needs more than {CONTEXT} bytes").into());
    }
    Ok((text, steps))
}
