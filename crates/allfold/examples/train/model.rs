//! Predicts the next byte from the last few: an embedding, one tanh layer and a softmax.

use std::ops::Range;

use fastrand::Rng;

/// How many bytes the model looks back.
pub const CONTEXT: usize = 8;
const BYTES: usize = 256;
const EMBEDDING: usize = 12;
const INPUTS: usize = CONTEXT * EMBEDDING;
const HIDDEN: usize = 96;

// Where each part lies in the weights and in the gradient, which are flat so that one call
// reduces it all. A layer is a row of biases, and then a row of weights for each of its inputs.
const EMBEDDINGS: Range<usize> = 0..BYTES * EMBEDDING;
const HIDDEN_LAYER: Range<usize> = EMBEDDINGS.end..EMBEDDINGS.end + (1 + INPUTS) * HIDDEN;
const OUTPUT_LAYER: Range<usize> = HIDDEN_LAYER.end..HIDDEN_LAYER.end + (1 + HIDDEN) * BYTES;

pub struct Model {
    pub weights: Vec<f32>,
}

struct Activations {
    inputs: [f32; INPUTS],
    hidden: [f32; HIDDEN],
    probabilities: [f32; BYTES],
}

impl Model {
    pub fn random(rng: &mut Rng) -> Self {
        Self { weights: (0..OUTPUT_LAYER.end).map(|_| 0.2 * (rng.f32() - 0.5)).collect() }
    }

    /// Returns the loss, in nats, of predicting `next`, and adds its gradient to `gradient`.
    pub fn add_gradient(&self, context: &[u8], next: u8, gradient: &mut [f32]) -> f32 {
        let Activations { inputs, hidden, probabilities } = self.predict(context);

        // `d_x` is the derivative of the loss by `x`.
        let mut d_logits = probabilities;
        d_logits[usize::from(next)] -= 1.0;
        let mut d_hidden = self.backward(OUTPUT_LAYER, &hidden, &d_logits, gradient);
        for (d, tanh) in d_hidden.iter_mut().zip(hidden) {
            *d *= 1.0 - tanh * tanh;
        }
        let d_inputs = self.backward(HIDDEN_LAYER, &inputs, &d_hidden, gradient);
        for (&byte, d_embedding) in context.iter().zip(d_inputs.chunks(EMBEDDING)) {
            add_scaled(&mut gradient[embedding_of(byte)], 1.0, d_embedding);
        }

        -probabilities[usize::from(next)].max(f32::MIN_POSITIVE).ln()
    }

    /// Draws bytes to follow `prompt`, which is at least `CONTEXT` long, until there are `len`.
    pub fn continue_text(&self, prompt: &[u8], len: usize, rng: &mut Rng) -> Vec<u8> {
        let mut text = prompt.to_vec();
        while text.len() < len {
            let probabilities = self.predict(&text[text.len() - CONTEXT..]).probabilities;
            let mut left = rng.f32();
            let drawn = (0..=u8::MAX).find(|&byte| {
                left -= probabilities[usize::from(byte)];
                left < 0.0
            });
            // Rounding can leave the probabilities a little short of one; then we draw again.
            text.extend(drawn);
        }
        text
    }

    fn predict(&self, context: &[u8]) -> Activations {
        let mut inputs = [0.0; INPUTS];
        for (&byte, input) in context.iter().zip(inputs.chunks_mut(EMBEDDING)) {
            input.copy_from_slice(&self.weights[embedding_of(byte)]);
        }
        let hidden = self.forward(HIDDEN_LAYER, &inputs).map(f32::tanh);
        let probabilities = softmax(self.forward(OUTPUT_LAYER, &hidden));
        Activations { inputs, hidden, probabilities }
    }

    fn forward<const OUT: usize>(&self, layer: Range<usize>, inputs: &[f32]) -> [f32; OUT] {
        let (biases, rows) = self.weights[layer].split_at(OUT);
        let mut outputs = [0.0; OUT];
        outputs.copy_from_slice(biases);
        for (&input, row) in inputs.iter().zip(rows.chunks(OUT)) {
            add_scaled(&mut outputs, input, row);
        }
        outputs
    }

    /// Adds to the layer's part of `gradient`, and returns the derivatives by its inputs.
    fn backward<const IN: usize>(
        &self,
        layer: Range<usize>,
        inputs: &[f32; IN],
        d_outputs: &[f32],
        gradient: &mut [f32],
    ) -> [f32; IN] {
        let width = d_outputs.len();
        let (d_biases, d_rows) = gradient[layer.clone()].split_at_mut(width);
        add_scaled(d_biases, 1.0, d_outputs);
        for (&input, d_row) in inputs.iter().zip(d_rows.chunks_mut(width)) {
            add_scaled(d_row, input, d_outputs);
        }

        let rows = self.weights[layer].chunks(width).skip(1);
        let mut d_inputs = [0.0; IN];
        for (d_input, row) in d_inputs.iter_mut().zip(rows) {
            *d_input = dot(row, d_outputs);
        }
        d_inputs
    }
}

fn embedding_of(byte: u8) -> Range<usize> {
    let start = EMBEDDINGS.start + usize::from(byte) * EMBEDDING;
    start..start + EMBEDDING
}

fn add_scaled(sums: &mut [f32], factor: f32, terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += factor * term;
    }
}

/// The dot product, in several partial sums so that the compiler can use SIMD.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    const LANES: usize = 16;
    const { assert!(HIDDEN.is_multiple_of(LANES) && BYTES.is_multiple_of(LANES)) };
    let mut sums = [0.0; LANES];
    for (left, right) in left.chunks_exact(LANES).zip(right.chunks_exact(LANES)) {
        for lane in 0..LANES {
            sums[lane] += left[lane] * right[lane];
        }
    }
    sums.iter().sum()
}

fn softmax(logits: [f32; BYTES]) -> [f32; BYTES] {
    let largest = logits.into_iter().fold(f32::MIN, f32::max);
    let odds = logits.map(|logit| (logit - largest).exp());
    let total: f32 = odds.iter().sum();
    odds.map(|odd| odd / total)
}
