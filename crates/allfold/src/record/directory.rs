//! Where records are written, and how many are kept.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// More files than this trigger pruning. This limit and the two below come on top of the room for
/// the writing job's own records.
const MOST_FILES: usize = 1024;

/// What pruning leaves. It is well under `MOST_FILES`, so that few writes have to prune.
const KEPT_FILES: usize = 768;
const KEPT_BYTES: u64 = 256 << 20;

/// A larger record always triggers pruning. Smaller ones cannot add up to more than `KEPT_BYTES`
/// before their number triggers it.
const LARGE_BYTES: usize = KEPT_BYTES as usize / MOST_FILES;

/// The suffix of a file that is still being written.
const UNFINISHED: &str = ".part";

/// The file name of one rank's record, which is named after one of its groups.
pub(super) fn file_name(group_id: &str, rank: usize) -> String {
    format!("allfold-{group_id}-rank{rank}.json")
}

#[derive(Clone)]
pub(crate) struct RecordDirectory(pub PathBuf);

impl RecordDirectory {
    /// `None` if records are switched off, or the user has no home directory.
    pub fn from_env() -> Option<Self> {
        let path = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let Some(chosen) = path("ALLFOLD_RECORDS") else {
            let absolute = |name| path(name).filter(|path| path.is_absolute());
            let in_home = || Some(absolute("HOME")?.join(".local/state"));
            return Some(Self(absolute("XDG_STATE_HOME").or_else(in_home)?.join("allfold")));
        };
        // The program may change its directory later.
        (chosen != Path::new("off")).then(|| Self(std::path::absolute(&chosen).unwrap_or(chosen)))
    }

    /// Writes a record, replacing any of the same name, and makes room by removing the oldest. All
    /// of the job's `ranks` may be writing to this directory, if it is on a shared file system.
    pub(super) fn write(&self, name: &str, bytes: &[u8], ranks: usize) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let unfinished = self.0.join(format!("{name}{UNFINISHED}"));
        let mut file =
            File::options().write(true).create_new(true).mode(0o600).open(&unfinished)?;
        file.write_all(bytes)
            .and_then(|()| fs::rename(&unfinished, self.0.join(name)))
            .inspect_err(|_| _ = fs::remove_file(&unfinished))?;
        // A failing call is waiting, and counting files is far quicker than looking at each.
        if bytes.len() > LARGE_BYTES || self.entries()?.count() > MOST_FILES + ranks {
            self.prune(KEPT_FILES + ranks, KEPT_BYTES + (ranks * bytes.len()) as u64)?;
        }
        Ok(())
    }

    fn prune(&self, kept_files: usize, kept_bytes: u64) -> io::Result<()> {
        let mut bytes = 0;
        for (index, (path, len)) in self.files()?.into_iter().enumerate() {
            bytes += len;
            if index >= kept_files || index > 0 && bytes > kept_bytes {
                // Another rank may have been faster.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }

    /// The whole records, newest first.
    pub fn records(&self) -> io::Result<Vec<PathBuf>> {
        let paths = self.files()?.into_iter().map(|(path, _)| path);
        Ok(paths.filter(|path| path.extension().is_some_and(|it| it == "json")).collect())
    }

    /// Our files and their lengths, newest first.
    fn files(&self) -> io::Result<Vec<(PathBuf, u64)>> {
        let describe = |entry: fs::DirEntry| {
            let metadata = entry.metadata().ok()?;
            Some((Reverse(metadata.modified().ok()?), entry.path(), metadata.len()))
        };
        let mut files: Vec<_> = self.entries()?.filter_map(describe).collect();
        files.sort_unstable();
        Ok(files.into_iter().map(|(_, path, len)| (path, len)).collect())
    }

    /// The entries whose names have the form of a record's.
    fn entries(&self) -> io::Result<impl Iterator<Item = fs::DirEntry>> {
        let entries = fs::read_dir(&self.0)?.flatten();
        Ok(entries.filter(|entry| entry.file_name().to_str().is_some_and(is_ours)))
    }
}

fn is_ours(name: &str) -> bool {
    let name = name.strip_suffix(UNFINISHED).unwrap_or(name);
    let parts = || name.strip_prefix("allfold-")?.strip_suffix(".json")?.split_once("-rank");
    parts().is_some_and(|(id, rank)| {
        id.len() == 16 && u64::from_str_radix(id, 16).is_ok() && rank.parse::<usize>().is_ok()
    })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_large_job_does_not_evict_its_own_records() {
        const RANKS: usize = MOST_FILES + 1;
        let directory =
            RecordDirectory(std::env::temp_dir().join(format!("allfold-{:x}", fastrand::u64(..))));
        for rank in 0..RANKS {
            directory.write(&file_name(&"0".repeat(16), rank), b"{}", RANKS).unwrap();
        }
        let kept = directory.records().unwrap().len();
        fs::remove_dir_all(&directory.0).unwrap();
        assert_eq!(kept, RANKS);
    }
}
