//! Writes a layerdiff trace with the standard library alone. Copy this file into your crate.

use std::fs::{self, File};
use std::io::{Result, Seek, Write};
use std::path::PathBuf;

pub struct Trace {
    index: File,
    data: File,
    calls: usize,
}

impl Trace {
    /// `None` unless `LAYERDIFF_TRACE` is set. It replaces an older trace there.
    pub fn from_env() -> Result<Option<Trace>> {
        let Some(folder) = std::env::var_os("LAYERDIFF_TRACE").map(PathBuf::from) else { return Ok(None) };
        fs::create_dir_all(&folder)?;
        let mut index = File::create(folder.join("index.jsonl"))?;
        index.write_all(b"{\"format\": \"layerdiff-trace\", \"version\": 1}\n")?;
        Ok(Some(Trace { index, data: File::create(folder.join("data.bin"))?, calls: 0 }))
    }

    /// Starts a forward call on these ids. Call it before `record`.
    pub fn begin_call(&mut self, tokens: &[u32]) -> Result<()> {
        self.calls += 1;
        self.index.write_all(format!("{{\"call\": {}, \"tokens\": {tokens:?}}}\n", self.calls - 1).as_bytes())
    }

    /// Records row-major values under a node's name. The data goes first, so that a crash leaves a readable trace.
    pub fn record(&mut self, name: &str, shape: &[usize], values: &[f32]) -> Result<()> {
        let (offset, call) = (self.data.stream_position()?, self.calls - 1);
        self.data.write_all(&values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<u8>>())?;
        let line = format!(
            "{{\"name\": {name:?}, \"type\": \"float32\", \"shape\": {shape:?}, \"offset\": {offset}, \"call\": {call}}}\n"
        );
        self.index.write_all(line.as_bytes())
    }
}
