//! The Adam optimizer.

const RATE: f32 = 0.005;
const MEAN_DECAY: f32 = 0.9;
const SQUARE_DECAY: f32 = 0.999;
const EPSILON: f32 = 1e-8;

pub struct Adam {
    /// For each weight, the running means of its gradient and of that gradient's square.
    moments: Vec<(f32, f32)>,
    steps: f32,
}

impl Adam {
    pub fn new(weights: usize) -> Self {
        Self { moments: vec![(0.0, 0.0); weights], steps: 0.0 }
    }

    pub fn step(&mut self, weights: &mut [f32], gradient: &[f32]) {
        self.steps += 1.0;
        // The running means start at zero, which makes them too small at first.
        let correction =
            (1.0 - SQUARE_DECAY.powf(self.steps)).sqrt() / (1.0 - MEAN_DECAY.powf(self.steps));
        for ((weight, slope), (mean, square)) in
            weights.iter_mut().zip(gradient).zip(&mut self.moments)
        {
            *mean = MEAN_DECAY * *mean + (1.0 - MEAN_DECAY) * slope;
            *square = SQUARE_DECAY * *square + (1.0 - SQUARE_DECAY) * slope * slope;
            *weight -= RATE * correction * *mean / (square.sqrt() + EPSILON);
        }
    }
}
