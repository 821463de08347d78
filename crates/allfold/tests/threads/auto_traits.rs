//! What users may rely on without our having written it down. A new field could take it away.

use std::fmt::Debug;

use allfold::cuda::Device;
use allfold::{
    Buffer, Builder, Endpoint, Error, Event, Group, Link, Op, Queue, Ref, RefMut, Source, Split,
    Stream, Work,
};

const fn is_debug<T: Debug>() {}

const fn crosses_threads<T: Debug + Send + Sync + Unpin>() {}

const _: () = {
    crosses_threads::<(Group, Endpoint, Queue<'_>, Link, Error, Device)>();
    crosses_threads::<(Stream, Event, Work, Op, Source, Split<'_>)>();
    crosses_threads::<(Buffer<f32>, Ref<f32>, RefMut<f32>)>();
    is_debug::<Builder<'_>>();
};
