//! Finds the memory that a call's programs name: the call's own buffers, and what the ranks of this
//! host lend.

use allfold_proto::program::{Area, Extent};

use super::interpreter::Bindings;
use crate::collective::export::Import;
use crate::device;
use crate::executor::{CpuExecutor, CudaExecutor, Fault};
use crate::group::GroupState;
use crate::group::peer_access::Offer;
use crate::memory::operands::{DeviceOperands, Operands};
use crate::memory::{BadRange, DeviceSpan, Span};

/// What one rank of this host lends during a call. It may be this rank.
pub(super) struct Lender {
    pub offer: Offer,
    /// The memory that `offer` refers to, in a call on a GPU.
    pub device_pool: Option<device::Extent>,
    /// Its input and its output, if they came from `Group::alloc`.
    pub buffers: [Option<Import>; 2],
}

/// `O` is the call's input and output, on the host or on a GPU.
pub(super) struct CallMemory<'a, O> {
    pub group: &'a GroupState,
    pub operands: O,
    /// By local rank.
    pub lenders: &'a [Lender],
}

impl<O> CallMemory<'_, O> {
    fn lender(&self, rank: usize) -> Result<&Lender, BadRange> {
        self.lenders.get(self.group.map.local_rank_of(rank)).ok_or(BadRange)
    }
}

impl Bindings<CpuExecutor> for CallMemory<'_, Operands<'_>> {
    fn locate(
        &self,
        lender: Option<usize>,
        extent: Extent,
        slot: usize,
    ) -> Result<Span<'_>, Fault> {
        let rank = lender.unwrap_or(self.group.rank);
        let area = match (extent.area, lender) {
            (Area::Pool, _) => {
                self.lender(rank)?.offer.slot(self.group.peers[rank].memory(), slot)?
            }
            (area, None) => self.on_host(area),
            (area, Some(_)) => {
                let buffer = &self.lender(rank)?.buffers[usize::from(area == Area::Output)];
                buffer.as_ref().ok_or(BadRange)?.span()?
            }
        };
        Ok(area.part(extent.at, extent.len)?)
    }

    fn has_recalled_loans(&self, lender: usize) -> bool {
        self.group.has_recalled_loans(lender)
    }

    fn on_host(&self, area: Area) -> Span<'_> {
        if area == Area::Input { self.operands.input } else { self.operands.output }
    }
}

impl Bindings<CudaExecutor> for CallMemory<'_, DeviceOperands<'_>> {
    fn locate(
        &self,
        lender: Option<usize>,
        extent: Extent,
        slot: usize,
    ) -> Result<DeviceSpan<'_>, Fault> {
        let area = match (extent.area, lender) {
            (Area::Input, None) => self.operands.input,
            (Area::Output, None) => self.operands.output,
            (Area::Pool, _) => {
                let Lender { offer, device_pool, .. } =
                    self.lender(lender.unwrap_or(self.group.rank))?;
                offer.device_slot(device_pool.as_ref().ok_or(BadRange)?, slot)?
            }
            _ => return Err(Fault::BadRange),
        };
        Ok(area.part(extent.at, extent.len)?)
    }
}
