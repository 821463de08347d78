//! Loads allfold's CUDA kernels into a context, from the PTX in `allfold-kernels`.

use std::ffi::CString;
use std::ptr::null_mut;

use allfold_kernels::{DType, PTX};

use super::driver::{attribute, call, sys};
use crate::error::Result;

const BLOCKS_PER_PROCESSOR: u32 = 32;

pub(super) struct CudaKernels {
    /// By the type's code.
    pub folds: Vec<sys::CUfunction>,
    pub folds_to_f32: Vec<sys::CUfunction>,
    pub copy: sys::CUfunction,
    pub most_blocks: u32,
}

impl CudaKernels {
    /// Loads them into the current context. Asking for each function now keeps the driver from
    /// loading it in the middle of a call, for which it may wait for every stream.
    pub fn load(device: sys::CUdevice) -> Result<Self> {
        let mut module = null_mut();
        // SAFETY: the text ends in a zero, and there is room for the answer.
        unsafe { call!(cuModuleLoadData(&raw mut module, PTX.as_ptr().cast())) }?;
        let find = |name: String| {
            let (mut function, name) = (null_mut(), CString::new(name).unwrap_or_default());
            // SAFETY: the module is never unloaded, and there is room for the answer.
            unsafe { call!(cuModuleGetFunction(&raw mut function, module, name.as_ptr())) }?;
            Ok(function)
        };
        let numbers = DType::ALL.iter().take_while(|dtype| !dtype.is_opaque());
        let halves = [DType::F16, DType::BF16].map(|dtype| find(format!("fold_{dtype}_to_f32")));
        let processors = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        Ok(Self {
            folds: numbers.map(|dtype| find(format!("fold_{dtype}"))).collect::<Result<_>>()?,
            folds_to_f32: halves.into_iter().collect::<Result<_>>()?,
            copy: find("copy".to_owned())?,
            most_blocks: attribute(device, processors)? as u32 * BLOCKS_PER_PROCESSOR,
        })
    }
}
