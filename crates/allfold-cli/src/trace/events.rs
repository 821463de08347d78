//! Chrome's Trace Event Format, as far as a timeline needs it.

use serde::Serialize;
use serde_json::{Value, json};

/// Something that happened, at Unix nanoseconds.
pub struct Item {
    pub name: String,
    pub start_ns: u64,
    /// `None` for an instant event.
    pub length_ns: Option<u64>,
    pub args: Value,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Trace {
    trace_events: Vec<Value>,
    display_time_unit: &'static str,
    /// Times count from here. Microseconds since 1970 would leave a float no room for fractions.
    #[serde(skip)]
    origin_ns: u64,
    #[serde(skip)]
    last_id: u32,
}

/// A heading for some tracks.
#[derive(Clone, Copy)]
pub struct Process(u32);

impl Trace {
    pub fn new(origin_ns: u64) -> Self {
        Self { trace_events: Vec::new(), display_time_unit: "ns", origin_ns, last_id: 0 }
    }

    /// Processes and threads draw from one series, since real pids repeat across hosts, and
    /// Perfetto takes a thread with a process's id for its main thread.
    fn fresh_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    pub fn add_process(&mut self, name: &str) -> Process {
        let pid = self.fresh_id();
        let naming = json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}});
        self.trace_events.push(naming);
        Process(pid)
    }

    /// The events of a thread have to nest, so items that overlap go on further threads.
    pub fn add_track(
        &mut self,
        Process(pid): Process,
        track: &str,
        category: &str,
        mut items: Vec<Item>,
    ) {
        items.sort_by_key(|item| item.start_ns);
        // The id of each thread, and when it is free again.
        let mut threads = Vec::<(u32, u64)>::new();
        for Item { name, start_ns, length_ns, args } in items {
            let free = threads.iter().position(|thread| thread.1 <= start_ns);
            let index = free.unwrap_or_else(|| {
                threads.push((self.add_thread(pid, track), 0));
                threads.len() - 1
            });
            threads[index].1 = start_ns.saturating_add(length_ns.unwrap_or(0));
            let (tid, ts) = (threads[index].0, micros(start_ns.saturating_sub(self.origin_ns)));
            let mut event = json!({"name": name, "cat": category, "pid": pid, "tid": tid, "ts": ts, "args": args});
            match length_ns {
                Some(length_ns) => {
                    (event["ph"], event["dur"]) = ("X".into(), micros(length_ns).into())
                }
                None => (event["ph"], event["s"]) = ("i".into(), "t".into()),
            }
            self.trace_events.push(event);
        }
    }

    fn add_thread(&mut self, pid: u32, name: &str) -> u32 {
        let (tid, args) = (self.fresh_id(), json!({"name": name}));
        let naming =
            json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args});
        self.trace_events.push(naming);
        tid
    }
}

pub fn micros(ns: u64) -> f64 {
    ns as f64 / 1e3
}
