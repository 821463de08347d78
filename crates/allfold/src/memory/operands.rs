//! The input and output of one call, as the code that runs the call sees them.

use super::device_span::DeviceSpan;
use super::span::Span;
use crate::device::Device;

/// A call's input and output in host memory.
#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    pub input: Span<'a>,
    pub output: Span<'a>,
}

/// A call's input and output on one GPU.
#[derive(Clone, Copy)]
pub(crate) struct DeviceOperands<'a> {
    pub device: Device,
    pub input: DeviceSpan<'a>,
    pub output: DeviceSpan<'a>,
}
