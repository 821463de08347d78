//! Opens the GPU of a CUDA array, and keeps it open for later arrays.

use std::sync::{Arc, Mutex, MutexGuard};

use allfold::Stream;
use allfold::bindings::OnDevice;
use allfold::cuda::Device;
use pyo3::prelude::*;

use crate::errors::DeviceError;
use crate::sync::lock;

pub(super) struct Gpu {
    device: Device,
    /// For a library that does not tell which stream it uses, but makes another wait for that.
    stream: Stream,
}

impl Gpu {
    /// Opening a GPU for the first time may take seconds.
    pub(super) fn open(py: Python<'_>, ordinal: usize) -> PyResult<Arc<Self>> {
        if let Some(gpu) = opened(py).iter().find(|gpu| gpu.device.ordinal() == ordinal) {
            return Ok(Arc::clone(gpu));
        }
        let open = || -> allfold::Result<_> {
            let device = Device::new(ordinal)?;
            Ok(Arc::new(Self { stream: device.stream()?, device }))
        };
        let gpu = py.detach(open).map_err(|error| DeviceError::new_err(error.to_string()))?;
        opened(py).push(Arc::clone(&gpu));
        Ok(gpu)
    }

    pub(super) fn own_stream(&self) -> usize {
        self.stream.cuda_handle().map_or(0, |handle| handle.expose_provenance())
    }

    /// For an array that is ready once the work now on `stream` is done.
    pub(super) fn after(&self, stream: usize) -> OnDevice {
        OnDevice { device: self.device, stream }
    }
}

/// The GPUs opened so far. The lock is taken only under the GIL, so it is never held during a fork.
fn opened(_: Python<'_>) -> MutexGuard<'static, Vec<Arc<Gpu>>> {
    static OPENED: Mutex<Vec<Arc<Gpu>>> = Mutex::new(Vec::new());
    lock(&OPENED)
}
