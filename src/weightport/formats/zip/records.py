"""The fixed parts of a zip file, as in PKWARE's APPNOTE. Fields that we neither read nor set are padding."""

from struct import Struct

# Signature, version needed, flags, method, date, CRC, stored size, size, name length, extra length.
LOCAL, LOCAL_SIGNATURE = Struct("<4sHHH2xHIIIHH"), b"PK\3\4"
# Signature, version made by, the fields of LOCAL, comment length, file mode, offset of the local header.
CENTRAL, CENTRAL_SIGNATURE = Struct("<4sHHHH2xHIIIHHH6xHI"), b"PK\1\2"
# Signature, members on this disk, members, directory size, directory offset, comment length.
END, END_SIGNATURE = Struct("<4s4xHHIIH"), b"PK\5\6"
# Signature, length of the rest, version made by, version needed, then as END without the comment.
END64, END64_SIGNATURE = Struct("<4sQHH8xQQQQ"), b"PK\6\6"
# Signature, offset of END64, disks.
LOCATOR, LOCATOR_SIGNATURE = Struct("<4s4xQI"), b"PK\6\7"
# The id and length of one field in a header's extra bytes.
EXTRA, ZIP64_FIELD = Struct("<HH"), 1

STORED, DEFLATED = 0, 8
ENCRYPTED_FLAG, UTF8_FLAG = 0x1, 0x800
MAX_16, MAX_32 = 0xFFFF, 0xFFFF_FFFF  # As a value, each means "see the zip64 record".
