//! Where a rank puts its input for a one-host collective. Each rank chooses its own route, and
//! posts the choice with its signature.

use allfold_proto::call::{PackedShape, Signature};

use crate::collective::export::{Exposed, Import};
use crate::group::GroupState;
use crate::group::failed::Failed;
use crate::memory::{BadRange, Span};
use crate::sync::Ordering;
use crate::transport::MailboxCell;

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
                    direct(2 * side + 1, place.offset);
                }
                3
            }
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
        let exposed = |side: usize| Exposed { export: word(2 * side), offset: word(2 * side + 1) };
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
        matches!(self, Self::Slots { .. })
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
    pub imports: [Option<Import>; 2],
}

impl Window {
    pub const fn new(route: Route) -> Self {
        Self { route, imports: [None, None] }
    }

    /// Finds the mappings of a peer's shared buffers, as far as they have arrived.
    pub fn map(&mut self, group: &GroupState, owner: usize) -> Result<(), Failed> {
        if let Route::Shared([input, output]) = self.route {
            self.imports = [input.import(group, owner)?, output.import(group, owner)?];
        }
        Ok(())
    }

    pub fn is_mapped(&self) -> bool {
        !matches!(self.route, Route::Shared(_)) || self.imports.iter().all(Option::is_some)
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
        match self.route {
            Route::Inline => Ok(cell.inline()),
            Route::Cell | Route::Slots { pool_offset: None, .. } => Ok(cell.payload()),
            Route::Slots { pool_offset: Some(offset), .. } => {
                let memory = group.peers[owner].memory();
                memory.part(offset, memory.len().saturating_sub(offset))
            }
            Route::Shared(_) => self.imports[side].as_ref().ok_or(BadRange)?.span(),
        }
    }
}
