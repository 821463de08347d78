//! What `--device cuda` adds: buffers on a GPU, timing by events, and the figures beside ours.

pub mod fold;
mod gpu;
mod operands;
pub mod rivals;

pub use self::gpu::{Baseline, Gpu, count_gpus};
pub use self::operands::OnGpu;
