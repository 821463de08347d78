//! What a call is: the collective that moves its bytes, and what the program called.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    Gather,
    Scatter,
    AllToAll,
    Barrier,
}

impl Collective {
    const ALL: [(Self, &'static str); 9] = [
        (Self::AllReduce, "all_reduce"),
        (Self::Reduce, "reduce"),
        (Self::ReduceScatter, "reduce_scatter"),
        (Self::AllGather, "all_gather"),
        (Self::Broadcast, "broadcast"),
        (Self::Gather, "gather"),
        (Self::Scatter, "scatter"),
        (Self::AllToAll, "all_to_all"),
        (Self::Barrier, "barrier"),
    ];

    pub(super) fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).map(|entry| entry.0)
    }

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    #[inline]
    pub fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// Whether a signature gives the length of a block, rather than of the whole.
    #[inline]
    pub fn has_blocks(self) -> bool {
        !matches!(self, Self::AllReduce | Self::Reduce | Self::Broadcast | Self::Barrier)
    }

    /// Whether an input holds a block for each rank.
    #[inline]
    pub fn cuts_input(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::Scatter | Self::AllToAll)
    }

    /// Whether each byte of an input has only one reader, which may then overwrite the staged copy.
    #[inline]
    pub fn is_pairwise(self, size: usize, folds_whole: bool) -> bool {
        match self {
            Self::AllReduce => !folds_whole,
            Self::AllGather | Self::Broadcast => size == 2,
            _ => true,
        }
    }

    /// Whether all readers want the same bytes of a rank's input.
    #[inline]
    pub fn has_one_block(self) -> bool {
        matches!(self, Self::AllGather | Self::Broadcast | Self::Gather)
    }
}

/// A call that is built on the collectives. Its signatures say so, which keeps it from matching a
/// plain collective, and lets errors name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// The collective itself.
    Plain,
    /// An all-reduce in which a rank gets the fold of the ranks up to its own.
    Scan,
    /// The same, without the rank's own input.
    ExclusiveScan,
    MinLoc,
    MaxLoc,
    Split,
    BroadcastObject,
    AllGatherObject,
    GatherObject,
    ScatterObject,
}

impl Variant {
    const ALL: [(Self, &'static str); 10] = [
        (Self::Plain, ""),
        (Self::Scan, "scan"),
        (Self::ExclusiveScan, "exclusive_scan"),
        (Self::MinLoc, "min_loc"),
        (Self::MaxLoc, "max_loc"),
        (Self::Split, "split"),
        (Self::BroadcastObject, "broadcast_object"),
        (Self::AllGatherObject, "all_gather_object"),
        (Self::GatherObject, "gather_object"),
        (Self::ScatterObject, "scatter_object"),
    ];

    pub(super) fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).map(|entry| entry.0)
    }

    #[inline]
    pub fn is_scan(self) -> bool {
        matches!(self, Self::Scan | Self::ExclusiveScan)
    }

    /// This variant's first collective.
    #[inline]
    pub const fn of(self, collective: Collective) -> CallName {
        CallName { collective, variant: self, step: 0 }
    }
}

/// Which collective of which call this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallName {
    pub collective: Collective,
    pub variant: Variant,
    /// From 0 to 3, for a variant that takes several collectives.
    pub step: u8,
}

impl CallName {
    /// The name of the method that the program called.
    #[inline]
    pub fn as_str(self) -> &'static str {
        match self.variant {
            Variant::Plain => self.collective.name(),
            variant => Variant::ALL[variant as usize].1,
        }
    }

    /// Whether the program gave the call a root.
    #[inline]
    pub fn has_root(self) -> bool {
        use Variant::*;
        match self.variant {
            Plain => self.collective.has_root(),
            variant => matches!(variant, BroadcastObject | GatherObject | ScatterObject),
        }
    }
}

impl From<Collective> for CallName {
    #[inline]
    fn from(collective: Collective) -> Self {
        Variant::Plain.of(collective)
    }
}
