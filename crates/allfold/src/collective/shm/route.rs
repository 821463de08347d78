//! Where a rank puts its input for a one-host collective. Each rank chooses its own route, and
//! posts the choice with its signature.

use std::sync::Arc;

use allfold_proto::call::{PackedShape, Signature};

use crate::device::GpuId;
use crate::group::GroupState;
use crate::memory::{BadRange, Span};
use crate::sync::Ordering;
use crate::sys::memory::Segment;
use crate::transport::MailboxCell;

/// A location in a buffer from `Group::alloc`, which peers can access directly.
#[derive(Clone, Copy)]
pub(crate) struct Exposed {
    pub export: u64,
    pub offset: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Route {
    /// In the cache line of the signature.
    Inline,
    /// In the cell, at the offsets that it has in the input.
    Cell,
    /// Slice by slice, in slots from the shared-memory pool, or in the cell if the pool has no
    /// room. `piece` is the longest piece that fits.
    Slots { pool_offset: Option<usize>, piece: usize },
    /// Not copied: peers read the input and write the output in the rank's own shared buffers.
    Shared([Exposed; 2]),
    /// Slice by slice, in slots on the rank's GPU. This route is never posted, but is derived from
    /// a [`PeerAccessOffer`].
    DevicePool { offset: usize, piece: usize },
}

/// A rank's offer to exchange data directly between GPUs. A call on CUDA memory posts it beside its
/// route, which goes through host memory and is the fallback.
#[derive(Clone, Copy)]
pub(crate) struct PeerAccessOffer {
    pub gpu_id: GpuId,
    /// The offset and the longest piece of the rank's slots in its device pool. They are used only
    /// if all ranks can access them.
    pub slots: Option<(usize, usize)>,
}

impl PeerAccessOffer {
    /// The words among a cell's details that a call on CUDA memory has no other use for.
    const DETAILS: [usize; 4] = [2, 3, 5, 6];
    const ANSWER: usize = 7;

    pub fn post(self, cell: MailboxCell<'_>) {
        let ([gpu, place], (offset, piece)) = (self.gpu_id.words(), self.slots.unwrap_or((0, 0)));
        for (index, word) in
            Self::DETAILS.into_iter().zip([offset as u64, piece as u64, gpu, place])
        {
            cell.details()[index].store(word, Ordering::Relaxed);
        }
    }

    pub fn of(cell: MailboxCell<'_>) -> Self {
        let [offset, piece, gpu, place] =
            Self::DETAILS.map(|index| cell.details()[index].load(Ordering::Relaxed));
        let slots = (piece > 0).then_some((offset as usize, piece as usize));
        Self { gpu_id: GpuId::from_words([gpu, place]), slots }
    }

    /// Posts whether this rank can use the device pools that the others offer. All ranks must have
    /// entered the call.
    pub fn post_answer(cell: MailboxCell<'_>, seq: u64, can_use_device_pools: bool) {
        cell.details()[Self::ANSWER]
            .store(seq << 1 | u64::from(can_use_device_pools), Ordering::Relaxed);
    }

    /// `None` until the rank has answered for this call.
    pub fn answer_in(cell: MailboxCell<'_>, seq: u64) -> Option<bool> {
        let word = cell.details()[Self::ANSWER].load(Ordering::Relaxed);
        (word >> 1 == seq).then_some(word & 1 == 1)
    }
}

const FACTOR: usize = 4;
const NO_POOL: u64 = u64::MAX;

impl Route {
    /// Posts the call. Whatever else belongs in the cell must be there already.
    #[inline(always)]
    pub fn post(self, cell: MailboxCell<'_>, signature: Signature, factor: Option<f64>) {
        let direct =
            |index: usize, word| cell.input_location()[index].store(word, Ordering::Relaxed);
        if let Some(factor) = factor {
            cell.details()[FACTOR].store(factor.to_bits(), Ordering::Relaxed);
        }
        // `unlent_signature_in` relies on the two routes that lend no memory having codes 0 and 1.
        let code: u64 = match self {
            Self::Inline => 0,
            Self::Cell => 1,
            Self::Slots { pool_offset, piece } => {
                direct(0, pool_offset.map_or(NO_POOL, |offset| offset as u64));
                direct(1, piece as u64);
                2
            }
            Self::Shared(places) => {
                for (side, place) in places.iter().enumerate() {
                    direct(2 * side, place.export);
                    direct(2 * side + 1, place.offset as u64);
                }
                3
            }
            Self::DevicePool { .. } => 4,
        };
        cell.post([
            signature.kind | code << Signature::KIND_BITS,
            signature.bytes,
            signature.shape.0,
        ]);
    }

    #[inline(always)]
    pub fn signature_in(cell: MailboxCell<'_>) -> Option<Signature> {
        let [kind, bytes, shape] = cell.posted()?;
        let kind = kind & ((1 << Signature::KIND_BITS) - 1);
        Some(Signature { kind, bytes, shape: PackedShape(shape) })
    }

    /// Like `signature_in`, but the result equals no call's signature if the route [is a
    /// loan](Self::is_a_loan). So the short cut checks both with one comparison.
    #[inline(always)]
    pub fn unlent_signature_in(cell: MailboxCell<'_>) -> Option<Signature> {
        let [kind, bytes, shape] = cell.posted()?;
        Some(Signature::from_words([kind & !(1 << Signature::KIND_BITS), bytes, shape]))
    }

    #[inline]
    pub fn factor_in(cell: MailboxCell<'_>) -> f64 {
        f64::from_bits(cell.details()[FACTOR].load(Ordering::Relaxed))
    }

    #[inline]
    pub fn of(cell: MailboxCell<'_>) -> Result<Self, BadRange> {
        let word = |index: usize| cell.input_location()[index].load(Ordering::Relaxed);
        let exposed =
            |side: usize| Exposed { export: word(2 * side), offset: word(2 * side + 1) as usize };
        match cell.posted().ok_or(BadRange)?[0] >> Signature::KIND_BITS {
            0 => Ok(Self::Inline),
            1 => Ok(Self::Cell),
            2 => Ok(Self::Slots {
                pool_offset: Some(word(0)).filter(|&at| at != NO_POOL).map(|at| at as usize),
                piece: word(1) as usize,
            }),
            3 => Ok(Self::Shared([exposed(0), exposed(1)])),
            _ => Err(BadRange),
        }
    }

    #[inline]
    pub fn uses_slots(self) -> bool {
        matches!(self, Self::Slots { .. } | Self::DevicePool { .. })
    }

    /// Whether the rank lends memory that it needs back when the call ends, and so has to wait for
    /// its peers. A cell's payload is left alone until the call after next, but slots are refilled.
    #[inline]
    pub fn is_a_loan(self) -> bool {
        !matches!(self, Self::Inline | Self::Cell)
    }
}

/// One rank's route, and the mappings that it refers to.
#[derive(Clone)]
pub(crate) struct Window {
    pub route: Route,
    pub imports: [Option<Arc<Segment>>; 2],
    /// Whether the memory that the route refers to has been found, for a call that has loans.
    pub is_mapped: bool,
}

impl Window {
    pub const fn new(route: Route) -> Self {
        let imports = [None, None];
        Self { route, imports, is_mapped: false }
    }

    /// Finds the mappings of a peer's shared buffers. `Ok(false)` if one is still on its way.
    pub fn map(&mut self, group: &GroupState, owner: usize) -> Result<bool, String> {
        let Route::Shared(places) = self.route else {
            return Ok(true);
        };
        let imports = group.peers[owner].imports.lock();
        for (place, import) in places.iter().zip(&mut self.imports) {
            match imports.get(&place.export) {
                Some(mapped) => *import = Some(mapped.clone()?),
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    /// The owner's input (side 0) or where its results go (side 1); or its slots, for both.
    #[inline]
    pub fn span<'a>(
        &'a self,
        group: &'a GroupState,
        owner: usize,
        seq: u64,
        side: usize,
    ) -> Result<Span<'a>, BadRange> {
        let cell = group.mailboxes[owner].cell(seq);
        let (memory, offset) = match self.route {
            Route::Inline => return Ok(cell.inline()),
            Route::Cell | Route::Slots { pool_offset: None, .. } => return Ok(cell.payload()),
            Route::Slots { pool_offset: Some(offset), .. } => (group.peers[owner].memory(), offset),
            Route::Shared(places) => (
                Span::of_segment(self.imports[side].as_deref().ok_or(BadRange)?),
                places[side].offset,
            ),
            Route::DevicePool { .. } => return Err(BadRange),
        };
        memory.part(offset, memory.len().saturating_sub(offset))
    }
}
