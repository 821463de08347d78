//! Which driver there is, and who may use this process's context.

use std::any::Any;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::RwLock;

use allfold::cuda::Device;

use crate::harness::{is_rank, say_skipped};

/// Where this is set, a machine without a driver fails the tests.
const REQUIRE_VARIABLE: &str = "TEST_REQUIRE_CUDA";

static CONTEXT: RwLock<()> = RwLock::new(());

/// Whether the test has to be skipped. If so, this has said why.
pub fn lacks_driver() -> bool {
    // A rank's first driver call is the test's to make.
    let Some(obstacle) = (!is_rank()).then(|| Device::new(0).err()).flatten() else {
        return false;
    };
    assert!(std::env::var_os(REQUIRE_VARIABLE).is_none(), "{obstacle}");
    say_skipped("there is no CUDA device");
    true
}

/// Like [`lacks_driver`], for a test that needs the double's switches.
pub fn lacks_double() -> bool {
    lacks_driver() || !is_double() && (say_skipped("it needs the test double"), true).1
}

pub fn is_double() -> bool {
    !symbol(c"double_is_here").is_null()
}

/// Leave to use the device in the test runner's own process.
pub struct Turn {
    pub device: Device,
    _guard: Box<dyn Any>,
}

/// `None` if the test has to be skipped.
pub fn beside_others() -> Option<Turn> {
    (!lacks_driver()).then(|| Turn { _guard: Box::new(CONTEXT.read()), device: device_of(0) })
}

/// For a test that stalls or captures a stream. Another test's `cuMemFree` would wait for it.
pub fn alone() -> Option<Turn> {
    (!lacks_driver()).then(|| Turn { _guard: Box::new(CONTEXT.write()), device: device_of(0) })
}

/// Ranks are dealt out to all the devices that there are.
pub fn device_of(rank: usize) -> Device {
    Device::new(rank % Device::count().unwrap()).unwrap()
}

/// Halts all streams of the double in this process, until it is dropped.
pub struct Freeze(());

impl Freeze {
    pub fn begin() -> Self {
        set_frozen(true);
        Self(())
    }
}

impl Drop for Freeze {
    fn drop(&mut self) {
        set_frozen(false);
    }
}

fn set_frozen(is_frozen: bool) {
    // SAFETY: the double defines the function with this type.
    let freeze: extern "C" fn(c_int) = unsafe { switch(c"double_freeze") };
    freeze(is_frozen.into());
}

/// Keeps calls of one function of the double from returning, until it is dropped.
pub struct Hold(extern "C" fn(*const c_char));

impl Hold {
    pub fn begin(function: &'static CStr) -> Self {
        // SAFETY: the double defines the function with this type.
        let hold = Self(unsafe { switch(c"double_hold") });
        hold.0(function.as_ptr());
        hold
    }

    pub fn has_caught_a_call(&self) -> bool {
        // SAFETY: the double defines the function with this type.
        let count: extern "C" fn() -> c_int = unsafe { switch(c"double_held_calls") };
        count() > 0
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0(std::ptr::null());
    }
}

/// The bytes that have left this process's devices for the host, and those that have entered them.
pub fn host_device_bytes() -> [usize; 2] {
    // SAFETY: the double defines the function with this type.
    let count: extern "C" fn(c_int) -> usize = unsafe { switch(c"double_crossed_bytes") };
    [count(1), count(0)]
}

/// # Safety
/// `F` must be a pointer to a function with the type of the double's.
unsafe fn switch<F>(name: &CStr) -> F {
    let address = symbol(name);
    assert!(!address.is_null(), "only the double has {name:?}");
    // SAFETY: the caller vouches for the type.
    unsafe { std::mem::transmute_copy(&address) }
}

fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: both names are C strings, and the library is never closed.
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        if library.is_null() { library } else { libc::dlsym(library, name.as_ptr()) }
    }
}
