"""What a redaction does to records. They are plain JSON here, so that fields of other versions are kept, and searched.

finder     finds a text, however JSON spells it
walk       visits every string of a record, and tells text from identifiers by the record's type
erasers    erase a text or a message from one record
traces     erases from a log what would let someone guess it: digests and recorded requests
decisions  checks the command, and decides what is logged
"""
