//! The buffer for descriptors that arrive with a message on a Unix socket.

use std::os::fd::{FromRawFd, OwnedFd, RawFd};

/// The most descriptors in a message: the kernel's `SCM_MAX_FD`.
const MAX_DESCRIPTORS: usize = 253;

/// An `SCM_RIGHTS` control message with room for the most descriptors that a sender can attach.
///
/// The kernel would close any that did not fit on the receiving thread, and a sender can make that
/// close block.
#[repr(C)]
pub struct ScmRights {
    header: libc::cmsghdr,
    descriptors: [RawFd; MAX_DESCRIPTORS],
}

impl Default for ScmRights {
    fn default() -> Self {
        // SAFETY: It is a plain C structure, for which zero is a valid value of every field.
        unsafe { std::mem::zeroed() }
    }
}

impl ScmRights {
    /// Makes this the control buffer of `message`.
    pub(super) fn attach_to(&mut self, message: &mut libc::msghdr) {
        message.msg_control = std::ptr::from_mut(self).cast();
        message.msg_controllen = (size_of::<libc::cmsghdr>() + size_of_val(&self.descriptors)) as _;
    }

    /// Takes ownership of the received descriptors.
    ///
    /// # Safety
    ///
    /// This buffer must have been attached to `message`, the kernel must have received into that
    /// message, and this must be the first call since.
    pub(super) unsafe fn take(&self, message: &libc::msghdr) -> Vec<OwnedFd> {
        // No socket of ours asks for other ancillary data, so rights come first or not at all.
        let header = &self.header;
        if message.msg_controllen == 0
            || (header.cmsg_level, header.cmsg_type) != (libc::SOL_SOCKET, libc::SCM_RIGHTS)
        {
            return Vec::new();
        }
        #[allow(clippy::unnecessary_cast, reason = "the length has 32 bits in musl")]
        let count = (header.cmsg_len as usize - size_of_val(header)) / size_of::<RawFd>();
        // SAFETY: The kernel has just opened each of these for us, and nothing else knows of them.
        self.descriptors[..count]
            .iter()
            .map(|&raw| unsafe { OwnedFd::from_raw_fd(raw) })
            .collect()
    }
}
