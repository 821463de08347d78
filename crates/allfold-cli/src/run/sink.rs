//! One of our output streams, shared by many writers that each have a label.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

pub struct Sink {
    pub is_terminal: bool,
    state: Mutex<SinkState>,
}

struct SinkState {
    /// `None` once a write has failed. The job goes on, and its output is dropped.
    file: Option<File>,
    /// Whether it failed for another reason than that the reader left.
    failed: bool,
    /// The label of the line that was last written, if that line is unfinished.
    open_line: Option<String>,
}

impl Sink {
    /// If stdout and stderr are the same file, they share a sink, so that their lines don't mix.
    pub fn stdout_and_stderr() -> io::Result<(Arc<Self>, Arc<Self>)> {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let identity = |file: &File| file.metadata().map(|meta| (meta.dev(), meta.ino()));
        let same = identity(&stdout)? == identity(&stderr)?;
        let stdout = Self::new(stdout);
        let stderr = if same { Arc::clone(&stdout) } else { Self::new(stderr) };
        Ok((stdout, stderr))
    }

    fn new(file: File) -> Arc<Self> {
        Arc::new(Self {
            is_terminal: file.is_terminal(),
            state: Mutex::new(SinkState { file: Some(file), failed: false, open_line: None }),
        })
    }

    /// Writes `text` with `label` before each line. An unfinished last line is continued by the
    /// next write with the same label, or broken off by one with another.
    pub fn write(&self, label: &str, text: &[u8]) {
        let mut state = self.lock();
        let mut labelled = Vec::with_capacity(text.len() + label.len());
        for line in text.split_inclusive(|&byte| byte == b'\n') {
            match state.open_line.take() {
                Some(open) if open == label => {}
                Some(_) => labelled.extend(b"\n".iter().chain(label.as_bytes())),
                None => labelled.extend(label.as_bytes()),
            }
            labelled.extend(line);
            if !line.ends_with(b"\n") {
                state.open_line = Some(label.to_owned());
            }
        }
        state.send(&labelled);
    }

    /// Finishes the line that a writer with `label` left open, if there is one.
    pub fn end_line(&self, label: &str) {
        let mut state = self.lock();
        if state.open_line.take_if(|open| open == label).is_some() {
            state.send(b"\n");
        }
    }

    pub fn has_failed(&self) -> bool {
        // A writer that is stuck holds the lock, and must not hold up our exit.
        self.state.try_lock().is_ok_and(|state| state.failed)
    }

    fn lock(&self) -> MutexGuard<'_, SinkState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SinkState {
    fn send(&mut self, mut bytes: &[u8]) {
        while let Some(file) = &self.file
            && !bytes.is_empty()
        {
            match rustix::io::write(file, bytes) {
                Ok(count) => bytes = &bytes[count..],
                // Whoever shares the stream with us may have made it non-blocking.
                Err(Errno::AGAIN | Errno::INTR) => {
                    let _ = poll(&mut [PollFd::new(file, PollFlags::OUT)], None);
                }
                Err(Errno::PIPE) => self.file = None,
                Err(error) => {
                    crate::console::log(format_args!("cannot write the ranks' output: {error}"));
                    self.file = None;
                    self.failed = true;
                }
            }
        }
    }
}
