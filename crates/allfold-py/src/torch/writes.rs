//! Notices that torch has written to a tensor, or resized its storage, while a call had it.

use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::intern;
use pyo3::prelude::*;

use super::environment::Environment;
use super::tensor::Tensor;
use crate::array::Description;

/// A tensor as it was when a call borrowed it.
pub(super) struct Snapshot {
    tensor: Py<PyAny>,
    storage: Py<PyAny>,
    address: usize,
    axes_hash: u64,
    /// `None` for an inference tensor, which counts no writes.
    version: Option<i64>,
}

impl Snapshot {
    /// `None` if the tensor's memory is not known, or it has none.
    #[inline]
    pub fn of(environment: &Environment, tensor: &Tensor<'_>) -> PyResult<Option<Self>> {
        let Some(array) = tensor.array().filter(|it| it.region.count() > 0) else {
            return Ok(None);
        };
        let py = tensor.object.py();
        let Some((tensor, storage)) = array.tensor_and_storage(py) else { return Ok(None) };
        // Asking an inference tensor for its version raises, which is slow. Most programs have none.
        static HAS_MET_INFERENCE_TENSOR: AtomicBool = AtomicBool::new(false);
        let is_inference = HAS_MET_INFERENCE_TENSOR.load(Ordering::Relaxed)
            && tensor.call_method0(intern!(py, "is_inference"))?.is_truthy()?;
        let version = if is_inference { None } else { version(environment, &tensor).ok() };
        if version.is_none() {
            HAS_MET_INFERENCE_TENSOR.store(true, Ordering::Relaxed);
        }
        let (tensor, storage) = (tensor.unbind(), storage.unbind());
        Ok(Some(Self {
            tensor,
            storage,
            address: array.address,
            axes_hash: array.axes_hash,
            version,
        }))
    }

    #[inline]
    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Self { tensor: self.tensor.clone_ref(py), storage: self.storage.clone_ref(py), ..*self }
    }

    #[inline]
    pub fn was_written(&self, py: Python<'_>, environment: &Environment) -> PyResult<bool> {
        let tensor = self.tensor.bind(py);
        let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        if address != self.address {
            return self.has_storage_moved(py);
        }
        match self.version {
            Some(earlier) if earlier != version(environment, tensor)? => {
                self.proves_a_write(py, environment)
            }
            _ => Ok(false),
        }
    }

    /// The tensor may also have been given other memory, as by `tensor.data = other`.
    #[cold]
    fn has_storage_moved(&self, py: Python<'_>) -> PyResult<bool> {
        let ask = |method| self.storage.call_method0(py, method)?.extract::<usize>(py);
        let start = ask("data_ptr")?;
        Ok(!(start..start + ask("nbytes")?).contains(&self.address))
    }

    /// Views share a version, so a new one is proof only for a tensor that covers its storage. It
    /// also counts changes of shape, which are excused for the tensor itself. Another view's leave
    /// no trace. Python kernels on those operations would see them, but then C++ threads anywhere in
    /// the process need the GIL, and deadlock under an extension that holds it.
    #[cold]
    fn proves_a_write(&self, py: Python<'_>, environment: &Environment) -> PyResult<bool> {
        let tensor = self.tensor.bind(py);
        Ok(Description::of(tensor, false).is_ok_and(|now| now.axes_hash() == self.axes_hash)
            && environment.help(py, "covers_its_storage", (tensor,))?.is_truthy()?)
    }
}

#[inline]
fn version(environment: &Environment, tensor: &Bound<'_, PyAny>) -> PyResult<i64> {
    tensor.getattr(environment.version_counter.bind(tensor.py()))?.extract()
}
