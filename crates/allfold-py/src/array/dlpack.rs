//! DLPack: the C exchange API where a type has it, as torch's tensors do, or else `__dlpack__`.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::{ptr, slice};

use allfold::bindings::{DType, OnDevice};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::ffi::{PyCapsule_GetPointer, PyCapsule_IsValid, PyObject};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple, PyType};

use super::cuda::Gpu;
use super::description::{Description, axes};

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

/// `DLPackExchangeAPI`.
#[repr(C)]
struct ExchangeApi {
    major: u32,
    minor: u32,
    unused: [*mut c_void; 4],
    describe: Option<Describe>,
    current_stream: Option<CurrentStream>,
}

type Describe = unsafe extern "C" fn(*mut PyObject, *mut Tensor) -> c_int;
type CurrentStream = unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int;

const MAJOR_VERSION: u32 = 1;
/// A copy counts too, as writing to it would not reach the program.
const READ_ONLY_OR_COPIED: u64 = 0b11;
/// An upper bound on a storage's size in bytes. An address above it cannot be a mere offset, and
/// most addresses are above it, which saves a call of `storage_offset` for each tensor.
const LARGEST_STORAGE: u64 = 1 << 44;
/// Plain and pinned host memory.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
const CUDA: i32 = 2;
const CUDA_MANAGED: i32 = 13;

/// What a type offers through the exchange API.
#[derive(Clone, Copy)]
struct Exchange {
    describe: Describe,
    current_stream: CurrentStream,
    is_torch: bool,
}

impl Exchange {
    #[inline]
    fn of(kind: &Bound<'_, PyType>) -> PyResult<Option<Self>> {
        // The first type that had the API, which is nearly always `torch.Tensor`.
        static FIRST: OnceLock<(Py<PyType>, Exchange)> = OnceLock::new();
        if let Some((_, exchange)) = FIRST.get().filter(|(first, _)| kind.is(first)) {
            return Ok(Some(*exchange));
        }
        let capsule = kind.getattr_opt(intern!(kind.py(), "__dlpack_c_exchange_api__"))?;
        let api = capsule.and_then(|it| contents::<ExchangeApi>(&it, c"dlpack_exchange_api"));
        // SAFETY: the table lives as long as the process, and every version starts with its number.
        let functions = api.and_then(|api| unsafe {
            ((*api).major == MAJOR_VERSION).then(|| (*api).describe.zip((*api).current_stream))?
        });
        let Some((describe, current_stream)) = functions else {
            return Ok(None);
        };
        let is_torch = kind.hasattr(intern!(kind.py(), "is_neg"))?;
        let exchange = Self { describe, current_stream, is_torch };
        FIRST.get_or_init(|| (kind.clone().unbind(), exchange));
        Ok(Some(exchange))
    }

    /// For an array that is ready once the library's current stream has done its work so far.
    #[inline(never)]
    fn on_cuda(self, py: Python<'_>, ordinal: usize) -> PyResult<OnDevice> {
        let (gpu, mut stream) = (Gpu::open(py, ordinal)?, ptr::null_mut());
        // SAFETY: we hold the GIL, and there is room for the answer.
        if unsafe { (self.current_stream)(CUDA, ordinal as i32, &raw mut stream) } != 0 {
            return Err(PyErr::fetch(py));
        }
        Ok(gpu.after(stream.expose_provenance()))
    }
}

#[inline]
pub(super) fn describe<'py>(
    object: &Bound<'py, PyAny>,
    is_queued: bool,
) -> PyResult<Description<'py>> {
    let Some(exchange @ Exchange { describe, is_torch, .. }) = Exchange::of(&object.get_type())?
    else {
        return export(object);
    };
    let mut tensor = MaybeUninit::uninit();
    // SAFETY: the object has the table's type, we hold the GIL, and there is room for the answer.
    if unsafe { describe(object.as_ptr(), tensor.as_mut_ptr()) } != 0 {
        return Err(PyErr::fetch(object.py()));
    }
    // SAFETY: the call filled it.
    let tensor = unsafe { tensor.assume_init_ref() };
    let ordinal = cuda_ordinal(tensor.device_type, tensor.device_id)?;
    // SAFETY: no Python code has run since the call.
    let mut description = unsafe { read(tensor, true, object.clone()) }?;
    if is_torch {
        check_torch_tensor(object, &description)?;
        if matches!(description.dtype, DType::I8 | DType::U8) {
            description.dtype = narrow_integer(object)?.unwrap_or(description.dtype);
        }
    }
    // Under a queued call the program may free a tensor's storage, as by `tensor.data = other`.
    if is_torch && is_queued {
        let storage = object.call_method0(intern!(object.py(), "untyped_storage"))?;
        description.owner = PyTuple::new(object.py(), [&description.owner, &storage])?.into_any();
    }
    if let Some(ordinal) = ordinal {
        description.cuda = Some(exchange.on_cuda(object.py(), ordinal)?);
    }
    Ok(description)
}

/// The CUDA device that `__dlpack_device__` names, if any.
pub(super) fn announced_cuda(object: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
    let Some(method) = object.getattr_opt("__dlpack_device__")? else {
        return Ok(None);
    };
    let (device_type, device_id) = method.call0()?.extract()?;
    cuda_ordinal(device_type, device_id)
}

/// `None` for host memory.
#[inline]
fn cuda_ordinal(device_type: i32, device_id: i32) -> PyResult<Option<usize>> {
    match (device_type, usize::try_from(device_id)) {
        _ if HOST_DEVICES.contains(&device_type) => Ok(None),
        (CUDA | CUDA_MANAGED, Ok(ordinal)) => Ok(Some(ordinal)),
        _ => Err(PyValueError::new_err("allfold takes only arrays in CPU or CUDA memory")),
    }
}

/// Refuses the tensors that torch's exchange API describes without an error, but whose values are
/// not in the memory described.
#[inline]
fn check_torch_tensor(tensor: &Bound<'_, PyAny>, description: &Description<'_>) -> PyResult<()> {
    let py = tensor.py();
    let may_be_complex = matches!(description.dtype, DType::C64 | DType::C128 | DType::Opaque(_));
    if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
        || may_be_complex && tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?
    {
        return Err(PyValueError::new_err(
            "the tensor is a conjugate or negative view: call resolve_conj() or resolve_neg()",
        ));
    }
    // A view of a storage that has no memory starts at its offset from address zero.
    let offset = || tensor.call_method0(intern!(py, "storage_offset"))?.extract::<usize>();
    let address = description.first.addr();
    if (address as u64) < LARGEST_STORAGE
        && address == offset()?.saturating_mul(description.unit)
        && description.axes.iter().all(|&(len, _)| len > 0)
    {
        return Err(PyValueError::new_err(
            "the tensor has no memory: its storage was freed, or it wraps another tensor",
        ));
    }
    Ok(())
}

/// Torch describes its integers of one to seven bits as those of eight.
fn narrow_integer(tensor: &Bound<'_, PyAny>) -> PyResult<Option<DType>> {
    let name = tensor.getattr(intern!(tensor.py(), "dtype"))?.str()?;
    let name = name.to_str()?;
    Ok((!name.ends_with('8')).then(|| DType::opaque([name.as_bytes()], 1)))
}

fn export<'py>(object: &Bound<'py, PyAny>) -> PyResult<Description<'py>> {
    let py = object.py();
    let Some(method) = object.getattr_opt("__dlpack__")? else {
        return Err(PyTypeError::new_err(format!(
            "expected an array with the buffer protocol or DLPack, not {}",
            object.get_type().name()?
        )));
    };
    let ordinal = announced_cuda(object)?;
    let gpu = ordinal.map(|ordinal| Gpu::open(py, ordinal)).transpose()?;
    // The library makes this stream wait for the work on the array.
    let options = gpu.iter().map(|gpu| ("stream", gpu.own_stream())).into_py_dict(py)?;
    let newest = options.copy()?;
    newest.set_item("max_version", (MAJOR_VERSION, 0))?;
    let capsule = match method.call((), Some(&newest)) {
        Err(unknown) if unknown.is_instance_of::<PyTypeError>(py) => {
            method.call((), Some(&options))
        }
        outcome => outcome,
    }?;
    let (tensor, is_writable) = tensor_in(&capsule)?;
    // JAX's arrays must never change, but its capsules do not say so.
    let is_writable = is_writable && !object.get_type().module()?.to_str()?.starts_with("jaxlib.");
    // SAFETY: the capsule is never marked as used, so it frees the tensor only when it is dropped.
    let tensor = unsafe { &*tensor };
    if cuda_ordinal(tensor.device_type, tensor.device_id)? != ordinal {
        return Err(PyValueError::new_err("the array is not where __dlpack_device__ says"));
    }
    // SAFETY: as above.
    let description = unsafe { read(tensor, is_writable, capsule.clone()) }?;
    Ok(Description { cuda: gpu.map(|gpu| gpu.after(gpu.own_stream())), ..description })
}

/// The tensor in a DLPack capsule, and whether it may be written.
fn tensor_in(capsule: &Bound<'_, PyAny>) -> PyResult<(*const Tensor, bool)> {
    // A capsule of this name holds a struct that starts with the tensor.
    if let Some(tensor) = contents::<Tensor>(capsule, c"dltensor") {
        return Ok((tensor, true));
    }
    match contents::<Versioned>(capsule, c"dltensor_versioned") {
        // SAFETY: every version starts with its number, and this one has our layout.
        Some(managed) if unsafe { (*managed).major } == MAJOR_VERSION => unsafe {
            Ok((&raw const (*managed).tensor, (*managed).flags & READ_ONLY_OR_COPIED == 0))
        },
        _ => Err(PyValueError::new_err("__dlpack__ did not return a DLPack 0 or 1 capsule")),
    }
}

#[inline]
fn contents<T>(capsule: &Bound<'_, PyAny>, name: &CStr) -> Option<*const T> {
    let (capsule, name) = (capsule.as_ptr(), name.as_ptr());
    // SAFETY: the object is alive, we hold the GIL, and the first call takes any object.
    unsafe {
        (PyCapsule_IsValid(capsule, name) != 0)
            .then(|| PyCapsule_GetPointer(capsule, name).cast_const().cast())
    }
}

/// # Safety
/// `tensor` must be valid, and its memory must live as long as `owner`.
#[inline(always)]
unsafe fn read<'py>(
    tensor: &Tensor,
    is_writable: bool,
    owner: Bound<'py, PyAny>,
) -> PyResult<Description<'py>> {
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if !bits.is_multiple_of(8) {
        return Err(PyValueError::new_err("the array's elements are not whole bytes"));
    }
    let numbers = |start: *const i64| match tensor.ndim {
        // SAFETY: a tensor with axes has a number for each.
        ndim @ 1.. => unsafe { slice::from_raw_parts(start, ndim as usize) }.iter(),
        _ => [].iter(),
    };
    let unit = bits / 8;
    let in_bytes = |&stride: &i64| (stride as isize).saturating_mul(unit as isize);
    let strides = (!tensor.strides.is_null()).then(|| numbers(tensor.strides).map(in_bytes));
    let offset = if tensor.data.is_null() { 0 } else { tensor.byte_offset as usize };
    Ok(Description {
        first: tensor.data.wrapping_add(offset),
        dtype: dtype(tensor),
        unit,
        axes: axes(numbers(tensor.shape).map(|&len| len as usize), strides, unit),
        is_writable,
        cuda: None,
        owner,
    })
}

#[inline]
fn dtype(tensor: &Tensor) -> DType {
    const INT: u8 = 0;
    const UINT: u8 = 1;
    const FLOAT: u8 = 2;
    const BFLOAT: u8 = 4;
    const COMPLEX: u8 = 5;
    const BOOL: u8 = 6;
    const FIRST_FLOAT8: u8 = 7;
    let opaque = || {
        let description: [&[u8]; 2] = [b"DLPack", &[tensor.code, tensor.bits]];
        DType::opaque(description, tensor.lanes.into())
    };
    match (tensor.code, tensor.bits) {
        _ if tensor.lanes != 1 => opaque(),
        (INT, 8) => DType::I8,
        (INT, 16) => DType::I16,
        (INT, 32) => DType::I32,
        (INT, 64) => DType::I64,
        (UINT, 8) => DType::U8,
        (UINT, 16) => DType::U16,
        (UINT, 32) => DType::U32,
        (UINT, 64) => DType::U64,
        (FLOAT, 16) => DType::F16,
        (FLOAT, 32) => DType::F32,
        (FLOAT, 64) => DType::F64,
        (BFLOAT, 16) => DType::BF16,
        (COMPLEX, 64) => DType::C64,
        (COMPLEX, 128) => DType::C128,
        (BOOL, 8) => DType::Bool,
        (code @ FIRST_FLOAT8.., 8) => DType::float8(code - FIRST_FLOAT8).unwrap_or_else(opaque),
        _ => opaque(),
    }
}
