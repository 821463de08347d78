//! Loads the CUDA driver, turns its result codes into errors, and refuses to call it after a fork
//! or during exit.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Once, OnceLock};
use std::time::{Duration, Instant};

pub(super) use cudarc::driver::sys;

use super::symbols::{self, invoke};
use crate::error::{Error, ErrorKind, Result, warn};
use crate::sys::fork::ForkGuard;

/// CUDA 12.0, which has every function that we call.
const OLDEST_VERSION: i32 = 12_000;

/// How long exit waits for threads that are inside the driver.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

static LOADED_IN: OnceLock<ForkGuard> = OnceLock::new();
static THREADS_IN_DRIVER: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Calls a function of the driver, and turns its result into ours. It needs an `unsafe` block.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let result = $crate::device::symbols::invoke!($function($($argument),*));
        $crate::device::driver::check(stringify!($function), result)
    }};
}
pub(super) use call;

/// A newer driver has codes that the enum lacks, so only the driver itself spells one out.
pub(super) fn check(function: &str, result: sys::CUresult) -> Result<()> {
    if result == sys::CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    if result == sys::CUresult::CUDA_ERROR_STUB_LIBRARY {
        return Err(failure(
            "CUDA is not available: the libcuda.so.1 on the library path is the toolkit's stub",
        ));
    }
    let (mut name, mut meaning) = (std::ptr::null(), std::ptr::null());
    // SAFETY: on success, the driver has set the pointer to a string that it never frees.
    let [name, meaning] = unsafe {
        let named = invoke!(cuGetErrorName(result, &raw mut name));
        let explained = invoke!(cuGetErrorString(result, &raw mut meaning));
        [(named, name), (explained, meaning)].map(|(answer, text)| match answer {
            sys::CUresult::CUDA_SUCCESS => CStr::from_ptr(text).to_string_lossy(),
            _ => "unknown".into(),
        })
    };
    Err(failure(format_args!("{function} failed with {name}: {meaning}")))
}

pub(super) fn failure(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Device, message)
}

pub(super) fn attribute(device: sys::CUdevice, which: sys::CUdevice_attribute) -> Result<i32> {
    let mut value = 0;
    // SAFETY: there is room for the answer.
    unsafe { call!(cuDeviceGetAttribute(&raw mut value, which, device)) }.map(|()| value)
}

/// Prints an error from a clean-up, which has no caller to return it to. A device that has failed
/// fails every call, so only the first error is shown.
pub(super) fn warn_if_failed(outcome: Result<()>) {
    static SHOWN: Once = Once::new();
    if let Err(error) = outcome
        && !is_inherited()
        && !is_exiting()
    {
        SHOWN.call_once(|| warn(&format!("while giving back CUDA resources, {error}")));
    }
}

/// Loads and starts the driver, unless that has been done.
pub(super) fn load() -> Result<()> {
    if LOADED_IN.get().is_some() {
        return guarded(|| Ok(()));
    }
    if !symbols::open_library() {
        return Err(failure("CUDA is not available: NVIDIA's driver, libcuda.so.1, was not found"));
    }
    let mut version = 0;
    // SAFETY: the calls get room for their answers.
    unsafe {
        call!(cuDriverGetVersion(&raw mut version))?;
        if version < OLDEST_VERSION {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(failure(format_args!(
                "CUDA is not available: the driver is for CUDA {major}.{minor}, and 12.0 is needed"
            )));
        }
        call!(cuInit(0)).map_err(|error| error.within("CUDA is not available"))?;
    }
    LOADED_IN.get_or_init(|| {
        // SAFETY: the handler only reads and writes atomics. It was added after the driver's own,
        // so it runs before them.
        unsafe { libc::atexit(block_calls_at_exit) };
        ForkGuard::new()
    });
    Ok(())
}

pub(super) fn is_inherited() -> bool {
    LOADED_IN.get().is_some_and(|fork_guard| fork_guard.is_inherited())
}

pub(super) fn is_exiting() -> bool {
    IS_EXITING.load(Ordering::SeqCst)
}

/// Runs `calls`, unless this process may not use the driver any more.
pub(super) fn guarded<T>(calls: impl FnOnce() -> Result<T>) -> Result<T> {
    if is_inherited() {
        return Err(failure("a forked child cannot use CUDA once its parent has"));
    }
    THREADS_IN_DRIVER.fetch_add(1, Ordering::SeqCst);
    let outcome = if is_exiting() { Err(failure("the process is exiting")) } else { calls() };
    THREADS_IN_DRIVER.fetch_sub(1, Ordering::SeqCst);
    outcome
}

/// Runs at exit. allfold's threads keep running while the driver shuts down, and must not call it
/// then. So this refuses new calls, and waits for those in progress.
extern "C" fn block_calls_at_exit() {
    IS_EXITING.store(true, Ordering::SeqCst);
    let start = Instant::now();
    while !is_inherited()
        && THREADS_IN_DRIVER.load(Ordering::SeqCst) > 0
        && start.elapsed() < EXIT_TIMEOUT
    {
        std::thread::sleep(Duration::from_micros(100));
    }
}
