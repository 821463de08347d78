//! The options of `allfold bench`.

use std::ffi::OsString;
use std::fmt;
use std::time::Duration;

use allfold::Op;
use clap::ValueEnum;
use clap::builder::{ArgPredicate, RangedU64ValueParser};

use crate::parse;

#[derive(clap::Args)]
pub struct Args {
    /// What to measure; commas join several
    #[arg(value_name = "COLLECTIVE", default_value = "all-reduce", value_delimiter = ',')]
    pub collectives: Vec<Collective>,

    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", default_value = "2", value_parser = parse::ranks)]
    #[arg(allow_negative_numbers = true)]
    pub ranks: usize,

    /// Sizes of the whole array in bytes; K, M and G are powers of 1024
    #[arg(long, value_delimiter = ',', value_parser = parse::bytes)]
    #[arg(default_value = "8,1K,16K,256K,1M,4M,25M,256M", allow_negative_numbers = true)]
    #[arg(default_value_if("fold", ArgPredicate::IsPresent, "256M"))]
    pub sizes: Vec<usize>,

    /// The type of the elements
    #[arg(long, default_value = "f32")]
    pub dtype: Dtype,

    /// The reduction, for the collectives that have one
    #[arg(long, default_value = "sum")]
    pub op: Reduction,

    /// Where the data lives
    #[arg(long, default_value = "cpu")]
    pub device: DeviceKind,

    /// Which memory, on the CPU [default: private]
    #[arg(long)]
    pub memory: Option<Memory>,

    /// On CUDA, the Python whose torch measures Gloo and NCCL
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    pub python: OsString,

    /// On CUDA, leave out Gloo and NCCL
    #[arg(long, conflicts_with = "python")]
    pub no_torch: bool,

    /// On CUDA, measure no collective, but the fold kernel with these numbers of sources
    #[arg(long, value_name = "SOURCES", value_delimiter = ',', allow_negative_numbers = true)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=64))]
    #[arg(conflicts_with_all = ["collectives", "ranks", "out_of_place", "join"])]
    pub fold: Vec<usize>,

    /// Give each call separate input and output buffers
    #[arg(long)]
    out_of_place: bool,

    /// Give each broadcast or reduce the next rank as its root
    #[arg(long)]
    pub rotate_root: bool,

    /// Queue the calls on private memory too
    #[arg(long, hide = true)]
    pub queued: bool,

    /// Sleep this long in each call: after a blocking one, or in place of the wait for a queued one
    #[arg(long, value_name = "SECONDS", value_parser = parse::seconds, hide = true)]
    pub pause: Option<Duration>,

    /// The least time to measure each size for
    #[arg(long, value_name = "SECONDS", default_value = "0.2", value_parser = parse::seconds)]
    #[arg(allow_negative_numbers = true)]
    pub duration: Duration,

    /// Print one JSON object a line for each size
    #[arg(long)]
    pub json: bool,

    /// Start no ranks, but be one of those that a launcher started
    #[arg(long)]
    pub join: bool,

    /// What Gloo and NCCL took, as JSON from the process that started the ranks
    #[arg(long, hide = true)]
    pub rivals: Option<String>,
}

impl Args {
    pub fn sizes_for(&self, collective: Collective) -> &[usize] {
        match collective {
            Collective::Barrier => &[0],
            _ => &self.sizes,
        }
    }

    pub fn op_for(&self, collective: Collective) -> Option<Reduction> {
        use Collective::{AllReduce, Reduce, ReduceScatter};
        matches!(collective, AllReduce | Reduce | ReduceScatter).then_some(self.op)
    }

    pub fn is_in_place(&self, collective: Collective) -> bool {
        !self.out_of_place && collective != Collective::SendRecv
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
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
    SendRecv,
    /// No call, but one pass that reads and writes the bytes, on all ranks at once
    Floor,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Dtype {
    F16,
    Bf16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Bool,
    Complex64,
    Complex128,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Reduction {
    Sum,
    Avg,
    Product,
    Min,
    Max,
    And,
    Or,
    Xor,
    PremulSum,
}

impl Reduction {
    pub fn for_ranks(self, ranks: usize) -> Op {
        match self {
            Self::Sum => Op::Sum,
            Self::Avg => Op::Avg,
            Self::Product => Op::Product,
            Self::Min => Op::Min,
            Self::Max => Op::Max,
            Self::And => Op::And,
            Self::Or => Op::Or,
            Self::Xor => Op::Xor,
            // The one factor with which repeated calls neither grow nor shrink the data.
            Self::PremulSum => Op::PremulSum(1.0 / ranks as f64),
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum DeviceKind {
    Cpu,
    /// Rank r uses GPU r, modulo the number of GPUs
    Cuda,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Memory {
    /// An ordinary `Vec`, and the blocking call
    #[default]
    Private,
    /// A buffer from `group.alloc`, and a queued call that is waited for at once
    Shared,
}

/// Displays choices as they are spelled on the command line.
macro_rules! display_as_spelled {
    ($($choice:ty),*) => {$(
        impl fmt::Display for $choice {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
            }
        }
    )*};
}
display_as_spelled!(Collective, Dtype, Reduction, Memory);
