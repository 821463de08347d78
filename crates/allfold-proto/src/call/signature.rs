//! The signature of a call: three words that the ranks exchange to check that their calls match.

use std::fmt;

use allfold_kernels::{DType, Op};

use super::name::{CallName, Collective, Variant};
use super::shape::PackedShape;

/// Describes one rank's call. A peer's signature may hold any bits: it is compared and printed, but
/// never trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    /// From the lowest bit: 4 for the collective, 4 for the op, 26 for the dtype, 2 for flags, 12
    /// for the root, 4 for the variant and 2 for its step.
    pub kind: u64,
    /// The length of the buffer, or of each block, or `UNEVEN`.
    pub bytes: u64,
    pub shape: PackedShape,
}

impl Signature {
    /// The rank has posted a table of block lengths.
    pub const UNEVEN: u64 = u64::MAX;
    /// The bits of `kind` that are in use.
    pub const KIND_BITS: u32 = 54;
    const REFUSED: u64 = 1 << 34;
    const ON_DEVICE: u64 = 1 << 35;
    /// Both flags together, as a refusal is on no device.
    const EXTERNAL: u64 = Self::REFUSED | Self::ON_DEVICE;
    const ROOT_SHIFT: u32 = 36;
    const VARIANT_SHIFT: u32 = 48;
    const STEP_SHIFT: u32 = 52;

    #[inline]
    pub fn new(name: CallName, dtype: DType, op: Option<Op>, root: usize, bytes: u64) -> Self {
        let (dtype, op) = (u64::from(dtype.code()), u64::from(op.map_or(0, Op::code)));
        let kind = Self::bits_of(name) | op << 4 | dtype << 8 | (root as u64) << Self::ROOT_SHIFT;
        Self { kind, bytes, shape: PackedShape::NONE }
    }

    #[inline(always)]
    fn bits_of(CallName { collective, variant, step }: CallName) -> u64 {
        collective as u64
            | (variant as u64) << Self::VARIANT_SHIFT
            | u64::from(step & 3) << Self::STEP_SHIFT
    }

    #[inline]
    pub fn from_words([kind, bytes, shape]: [u64; 3]) -> Self {
        Self { kind, bytes, shape: PackedShape(shape) }
    }

    #[inline]
    pub fn words(self) -> [u64; 3] {
        [self.kind, self.bytes, self.shape.0]
    }

    /// The same call on CUDA memory.
    #[inline]
    pub fn on_device(self) -> Self {
        Self { kind: self.kind | Self::ON_DEVICE, ..self }
    }

    #[inline]
    pub fn is_on_device(self) -> bool {
        self.kind & Self::EXTERNAL == Self::ON_DEVICE
    }

    /// The same call with this op, for data that another library moves.
    pub(super) fn external(self, op: Option<Op>) -> Self {
        let op = u64::from(op.map_or(0, Op::code));
        Self { kind: self.kind | op << 4 | Self::EXTERNAL, ..self }
    }

    #[inline]
    pub fn is_external(self) -> bool {
        self.kind & Self::EXTERNAL == Self::EXTERNAL
    }

    /// The signature of a call that this rank refused before it began.
    pub fn refusal(name: CallName) -> Self {
        let kind = Self::bits_of(name) | Self::REFUSED;
        Self { kind, bytes: 0, shape: PackedShape::NONE }
    }

    #[inline]
    pub fn is_refusal(self) -> bool {
        self.kind & Self::EXTERNAL == Self::REFUSED
    }

    #[inline]
    pub fn is_even(self) -> bool {
        self.bytes != Self::UNEVEN
    }

    pub fn collective(self) -> Option<Collective> {
        Collective::from_code(self.kind as u8 & 0xf)
    }

    pub fn call_name(self) -> Option<CallName> {
        let variant = Variant::from_code(self.variant_code())?;
        let step = (self.kind >> Self::STEP_SHIFT) as u8 & 3;
        Some(CallName { collective: self.collective()?, variant, step })
    }

    #[inline]
    fn variant_code(self) -> u8 {
        (self.kind >> Self::VARIANT_SHIFT) as u8 & 0xf
    }

    /// Whether it is a scan of either kind.
    #[inline]
    pub fn is_scan(self) -> bool {
        self.variant_code() == Variant::Scan as u8 || self.is_exclusive_scan()
    }

    #[inline]
    pub fn is_exclusive_scan(self) -> bool {
        self.variant_code() == Variant::ExclusiveScan as u8
    }

    pub fn name(self) -> &'static str {
        self.call_name().map_or("an unknown call", CallName::as_str)
    }

    #[inline]
    pub fn dtype(self) -> DType {
        DType::from_code(self.kind >> 8)
    }

    /// The signature does not hold the factor of a pre-multiplied sum, so that is returned as 1.
    pub fn op(self) -> Option<Op> {
        Op::from_code(self.kind as u8 >> 4)
    }

    /// Whether [`dtype`](Self::dtype) is this one, in less time.
    #[inline]
    pub fn has_dtype(self, dtype: DType) -> bool {
        (self.kind >> 8) as u32 % (1 << DType::CODE_BITS) == dtype.code()
    }

    #[inline]
    pub fn root(self) -> usize {
        ((self.kind % (1 << Self::VARIANT_SHIFT)) >> Self::ROOT_SHIFT) as usize
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if self.is_refusal() {
            return f.write_str(", refused before it began");
        }
        let Some(name) = self.call_name().filter(|it| it.collective != Collective::Barrier) else {
            return f.write_str("()");
        };
        if name.step > 0 {
            return write!(f, ", in step {}", name.step + 1);
        }
        // It shows only the arguments that the program gave.
        let (collective, shows_op) = match name.variant {
            Variant::Plain | Variant::Scan | Variant::ExclusiveScan => (name.collective, true),
            Variant::MinLoc | Variant::MaxLoc => (name.collective, false),
            _ if name.has_root() => return write!(f, "(root {})", self.root()),
            _ => return f.write_str("()"),
        };
        f.write_str("(")?;
        if let Some(op) = self.op().filter(|_| shows_op) {
            write!(f, "{op}, ")?;
        }
        if self.bytes == Self::UNEVEN {
            write!(f, "{} in uneven blocks", self.dtype())?;
        } else {
            let each = if collective.has_blocks() { " a rank" } else { "" };
            write!(f, "{}{each}", describe_payload(self.dtype(), self.bytes))?;
        }
        if self.shape != PackedShape::NONE {
            write!(f, ", {}", self.shape)?;
        }
        if collective.has_root() {
            write!(f, ", root {}", self.root())?;
        }
        if self.is_on_device() {
            f.write_str(", on cuda")?;
        }
        f.write_str(")")
    }
}

/// `f32 x 256000`
pub fn describe_payload(dtype: DType, bytes: u64) -> String {
    format!("{dtype} x {}", bytes / dtype.size() as u64)
}

/// `rank 3`, or `ranks 0-2, 5`, for ranks in ascending order.
pub fn name_ranks(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", runs.collect::<Vec<_>>().join(", "))
}
