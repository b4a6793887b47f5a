//! Encodes records as the bytes of one pcapng or pcap file.

use std::collections::BTreeMap;
use std::io;

use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use usnet_packet::MAX_FRAME_LEN;

use super::record::CaptureRecord;
use crate::config::{CaptureFormat, CaptureOutput};
use crate::log::printable;

/// After this many links a new pcapng section begins, which bounds the memory for their names.
const MAX_LINKS: usize = 4096;
/// The direction bits of `epb_flags`.
const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;

pub(super) struct Encoder {
    snaplen: u32,
    /// `None` for classic pcap.
    section: Option<Section>,
}

impl Encoder {
    /// Begins a file, and appends its header to `bytes`.
    pub(super) fn begin(output: CaptureOutput, bytes: &mut Vec<u8>) -> io::Result<Self> {
        let snaplen = (output.snap_length.unwrap_or(u32::MAX)).min(MAX_FRAME_LEN as u32);
        let is_pcapng = output.format == CaptureFormat::Pcapng;
        let mut section = is_pcapng.then(|| Section::begin(snaplen)).transpose()?;
        match &mut section {
            Some(section) => bytes.append(section.writer.get_mut()),
            None => _ = pcap_writer(snaplen, bytes)?,
        }
        Ok(Self { snaplen, section })
    }

    /// Appends one frame to `bytes`.
    pub(super) fn add(
        &mut self,
        record: &CaptureRecord<'_>,
        bytes: &mut Vec<u8>,
    ) -> io::Result<()> {
        let data = &record.bytes[..record.bytes.len().min(self.snaplen as usize)];
        let Some(section) = &mut self.section else {
            // pcap-file writes a packet only after a file header, which is cut off again here.
            let mut scratch = Vec::new();
            let packet = PcapPacket::new(record.time, record.length, data);
            let packet = packet.map_err(io::Error::other)?;
            let length = pcap_writer(self.snaplen, &mut scratch)?.write_packet(&packet);
            bytes.extend(&scratch[scratch.len() - length.map_err(io::Error::other)?..]);
            return Ok(());
        };
        if section.links.len() == MAX_LINKS {
            *section = Section::begin(self.snaplen)?;
        }
        let block = EnhancedPacketBlock {
            interface_id: section.interface_id(record.source, self.snaplen)?,
            timestamp: record.time,
            original_len: record.length,
            data: data.into(),
            options: vec![
                EnhancedPacketOption::Flags(if record.inbound { INBOUND } else { OUTBOUND }),
                EnhancedPacketOption::Common(CommonOption::Comment(printable(record.note).into())),
            ],
        };
        (section.writer.write_pcapng_block(block)).map_err(io::Error::other)?;
        bytes.append(section.writer.get_mut());
        Ok(())
    }
}

/// Appends a classic pcap header to `bytes`.
fn pcap_writer(snaplen: u32, bytes: &mut Vec<u8>) -> io::Result<PcapWriter<&mut Vec<u8>>> {
    let header = PcapHeader {
        snaplen,
        ..PcapHeader::default()
    };
    PcapWriter::with_header(bytes, header).map_err(io::Error::other)
}

/// A pcapng section. Each of the switch's links appears in it as an interface.
struct Section {
    writer: PcapNgWriter<Vec<u8>>,
    /// The interface id of each link seen so far.
    links: BTreeMap<String, u32>,
}

impl Section {
    fn begin(snaplen: u32) -> io::Result<Self> {
        let mut section = Self {
            writer: PcapNgWriter::new(Vec::new()).map_err(io::Error::other)?,
            links: BTreeMap::new(),
        };
        // libpcap rejects a file without an interface description, even one that has no frames.
        section.interface_id("usnetd", snaplen).map(|_| section)
    }

    /// Writes an interface description block if the link is new.
    fn interface_id(&mut self, link: &str, snaplen: u32) -> io::Result<u32> {
        if let Some(&id) = self.links.get(link) {
            return Ok(id);
        }
        let nanoseconds = InterfaceTsResolution::new(false, 9).map_err(io::Error::other)?;
        let block = InterfaceDescriptionBlock {
            linktype: DataLink::ETHERNET,
            snaplen,
            options: vec![
                InterfaceDescriptionOption::IfName(printable(link).into()),
                InterfaceDescriptionOption::IfTsResol(nanoseconds),
            ],
        };
        (self.writer.write_pcapng_block(block)).map_err(io::Error::other)?;
        let id = self.links.len() as u32;
        self.links.insert(link.into(), id);
        Ok(id)
    }
}
