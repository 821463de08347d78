//! Identifies a call in the flight recorder. The description is packed into three machine words, so
//! that recording it is cheap.

use allfold_kernels::DType;
use allfold_proto::call::{CallName, Signature, describe_payload};

use super::format::{Call, State, Timing};
use crate::transport::TrafficClass;

/// Bits of a transfer's first word, between its element type and its peer.
const IS_PROBE: u64 = 2 << DType::CODE_BITS;
const IS_ANY_TAG: u64 = 4 << DType::CODE_BITS;

#[derive(Clone, Copy)]
pub(crate) struct Subject {
    pub(super) class: TrafficClass,
    /// The call's number, which starts at one.
    pub(super) number: u64,
    /// The first word uses at most [`Signature::KIND_BITS`] bits.
    pub(super) words: [u64; 3],
}

impl Subject {
    #[inline(always)]
    pub fn collective(seq: u64, signature: Signature) -> Self {
        Self { class: TrafficClass::Collectives, number: seq, words: signature.words() }
    }

    /// A probe has no `payload`.
    #[inline(always)]
    pub fn transfer(
        id: u64,
        is_send: bool,
        (peer, tag): (Option<usize>, Option<u64>),
        payload: Option<(DType, usize)>,
    ) -> Self {
        let peer = peer.map_or(0, |peer| peer as u64 + 1);
        let (code, bytes) =
            payload.map_or((IS_PROBE, 0), |(dtype, bytes)| (u64::from(dtype.code()) << 1, bytes));
        let kind = u64::from(is_send) | code | tag.map_or(IS_ANY_TAG, |_| 0) | peer << 32;
        let words = [kind, bytes as u64, tag.unwrap_or(0)];
        Self { class: TrafficClass::Transfers, number: id, words }
    }

    pub(super) fn decode(self, state: State, start_ns: u64, timing: Option<Timing>) -> Call {
        let (name, signature, bytes, peer) = match self.class {
            TrafficClass::Collectives => {
                let call = Signature::from_words(self.words);
                let has_root = call.call_name().is_some_and(CallName::has_root);
                let root = (has_root && !call.is_refusal()).then(|| call.root());
                (call.name(), call.to_string(), call.is_even().then_some(call.bytes), root)
            }
            TrafficClass::Transfers => {
                let [kind, bytes, tag] = self.words;
                let (name, way) = if kind & 1 == 1 { ("send", "to") } else { ("recv", "from") };
                let dtype = DType::from_code(kind >> 1);
                let peer = ((kind >> 32) as usize).checked_sub(1);
                let who = peer.map_or("any rank".to_owned(), |peer| format!("rank {peer}"));
                let tag = if kind & IS_ANY_TAG == 0 { &format!("tag {tag}") } else { "any tag" };
                let payload = describe_payload(dtype, bytes);
                match kind & IS_PROBE {
                    0 => {
                        (name, format!("{name}({payload}, {way} {who}, {tag})"), Some(bytes), peer)
                    }
                    _ => ("probe", format!("probe(from {who}, {tag})"), None, peer),
                }
            }
        };
        let (number, name) = (self.number, name.to_owned());
        Call { number, name, signature, bytes, peer, state, start_ns, timing }
    }
}
