//! Finds the driver's functions in `libcuda.so.1`.
//!
//! cudarc supplies their declarations. Its own loader tries `libcuda.so` first, which is the name
//! of the toolkit's stub, and cannot be told otherwise.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys;

use crate::sync::debug_assert_unlocked;

/// The handle's address. The library is never closed.
static LIBRARY: OnceLock<usize> = OnceLock::new();

/// Returns whether the library was found.
pub(super) fn open_library() -> bool {
    // SAFETY: the name is a C string. Loading runs the driver's constructors.
    let handle =
        unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL) };
    if handle.is_null() {
        return false;
    }
    LIBRARY.get_or_init(|| handle.expose_provenance());
    true
}

/// The address of one function, once it has been looked up.
pub(super) struct Symbol {
    name: &'static CStr,
    address: OnceLock<usize>,
}

impl Symbol {
    /// `name` ends in a zero.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no C string") };
        Self { name, address: OnceLock::new() }
    }

    /// `None` if the driver lacks the function, or is not loaded.
    ///
    /// # Safety
    /// The argument must be cudarc's function of the same name.
    pub unsafe fn typed_as<D: Declaration>(&self, _: D) -> Option<D::InC> {
        debug_assert_unlocked();
        let library = std::ptr::with_exposed_provenance_mut(*LIBRARY.get()?);
        // SAFETY: the library is open, and the name is a C string.
        let find = || unsafe { libc::dlsym(library, self.name.as_ptr()) }.expose_provenance();
        let address = std::ptr::with_exposed_provenance::<c_void>(*self.address.get_or_init(find));
        // SAFETY: `InC` is a pointer to a function with the parameters that NVIDIA declares.
        (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
    }
}

/// The type of one of cudarc's functions, and that of the driver's function which it stands for.
pub(super) trait Declaration {
    type InC;
}

macro_rules! declarations {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Declaration for unsafe fn($first, $($rest),*) -> sys::CUresult {
            type InC = unsafe extern "C" fn($first, $($rest),*) -> sys::CUresult;
        }
        declarations!($($rest)*);
    };
}
declarations!(A B C D E F G H I J K);

/// Calls a function of the driver, and returns its result code. It needs an `unsafe` block.
macro_rules! invoke {
    (@type_of $argument:expr) => { _ };
    ($function:ident($($argument:expr),* $(,)?)) => {{
        use ::cudarc::driver::sys::{self, CUresult};
        use $crate::device::symbols::{Symbol, invoke};
        static SYMBOL: Symbol = Symbol::new(concat!(stringify!($function), "\0"));
        let declared: unsafe fn($(invoke!(@type_of $argument)),*) -> CUresult = sys::$function;
        match SYMBOL.typed_as(declared) {
            Some(function) => function($($argument),*),
            None => CUresult::CUDA_ERROR_NOT_FOUND,
        }
    }};
}
pub(super) use invoke;
