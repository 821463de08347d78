//! The Rust types that a call can carry.

use allfold_kernels::DType;
use allfold_proto::call::{Call, CallName};
use half::{bf16, f16};
use num_complex::Complex;

/// A type whose values ranks can exchange.
///
/// The floats (with [`f16`](struct@f16) and [`bf16`]), the integers up to 64 bits, `bool` and
/// [`Complex`] floats can also be reduced. To send a type of your own, implement [`Opaque`].
/// This trait is sealed.
pub trait Element:
    Copy + Send + Sync + 'static + bytemuck::NoUninit + bytemuck::Zeroable + sealed::Sealed
{
    #[doc(hidden)]
    fn dtype() -> DType;
}

/// Marks plain data that travels as bytes: it can be sent, broadcast and gathered, but not reduced.
///
/// Ranks compare the type's name and size. They leave out the path of its module, so that two
/// programs can each declare it.
///
/// ```
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Particle {
///     position: [f32; 3],
///     id: u32,
/// }
///
/// impl allfold::Opaque for Particle {}
/// # fn is_element<T: allfold::Element>() {}
/// # is_element::<Particle>();
/// ```
pub trait Opaque: bytemuck::Pod + Send + Sync {}

impl<T: bytemuck::Pod + Send + Sync, const N: usize> Opaque for [T; N] {}

/// A call on elements of type `T`.
#[inline]
pub(crate) fn call_on<T: Element>(name: impl Into<CallName>) -> Call<'static> {
    Call::new(name, T::dtype(), size_of::<T>())
}

mod sealed {
    pub trait Sealed {}
}

impl<T: Opaque> sealed::Sealed for T {}

impl<T: Opaque> Element for T {
    fn dtype() -> DType {
        let paths = std::any::type_name::<T>().split_inclusive(['<', '[', ',', ';', ' ']);
        let names = paths.filter_map(|path| path.rsplit(':').next());
        DType::opaque(names.map(str::as_bytes), size_of::<T>())
    }
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),* $(,)?) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            #[inline(always)]
            fn dtype() -> DType {
                DType::$dtype
            }
        }

        const _: () = assert!(size_of::<$type>() == DType::$dtype.size());
    )*};
}

elements! {
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64,
    i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    bool => Bool, Complex<f32> => C64, Complex<f64> => C128,
}

#[cfg(target_pointer_width = "64")]
elements! { isize => I64, usize => U64 }

#[cfg(target_pointer_width = "32")]
elements! { isize => I32, usize => U32 }
