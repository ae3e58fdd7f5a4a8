package etcdfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"os"

	"go.etcd.io/etcd/server/v3/storage/schema"
	"google.golang.org/protobuf/encoding/protowire"
)

// The layout of bbolt's files, version 2. bbolt has a check of its own, but it meets
// a damaged page by ending the process, and it can read neither a zip nor a locked file.
const (
	pageHeaderSize = 16 // ID (8 bytes), kind (2), elements (2), further pages (4)
	elementSize    = 16
	metaSize       = 64
	bucketSize     = 16 // root page (8), sequence (8); a root of 0 is followed by the bucket's only page
	noFreelist     = 1<<64 - 1

	branchPage   = 0x01
	leafPage     = 0x02
	freelistPage = 0x10
	bucketEntry  = 0x01

	// maxPageSpan bounds the buffer. A page that is longer has only its header checked.
	maxPageSpan = 64 << 20
	// maxDepth is far past that of any tree that fits on a disk.
	maxDepth = 64
)

var native = binary.NativeEndian

// A PageError says which page of a database is damaged, and how.
type PageError struct {
	Page    uint64
	Offset  uint64 // in bytes
	Problem string
}

func (e *PageError) Error() string {
	return fmt.Sprintf("page %d of the database, at byte %d, %s", e.Page, e.Offset, e.Problem)
}

// A pageChecker is written a database from its first byte on. Which pages are in use is
// known only at the end, so it keeps a summary of all that look like one, and check follows the tree.
type pageChecker struct {
	unread bytes.Buffer
	meta   *meta // nil until the first two pages have come
	pages  []pageSummary
	err    error
}

type meta struct{ pageSize, root, freelist, pages, transaction uint64 }

type pageSummary struct {
	kind          uint16 // 0 unless the page has its own ID and a known kind
	further       uint32 // how many of the following pages belong to this one
	blank, used   bool
	badRecord     bool // a value is no protobuf message, which matters in the bucket of keys alone
	*pageContents      // nil if the page is empty, or past maxPageSpan
}

type pageContents struct {
	problem     string
	first, last string
	children    []child // the pages under a branch, or the roots of the buckets in a leaf
}

type child struct {
	key  string
	page uint64
}

func parseMeta(page []byte) *meta {
	m := page[pageHeaderSize:][:metaSize]
	sum := fnv.New64a()
	sum.Write(m[:56])
	size := uint64(native.Uint32(m[8:]))
	if native.Uint32(m) != boltMagic || native.Uint64(m[56:]) != sum.Sum64() || size < 512 || size > 1<<20 {
		return nil
	}
	return &meta{pageSize: size, root: native.Uint64(m[16:]), freelist: native.Uint64(m[32:]), pages: native.Uint64(m[40:]), transaction: native.Uint64(m[48:])}
}

// Write never fails, so that a wrong checksum is reported before the damage that it explains.
func (c *pageChecker) Write(p []byte) (int, error) {
	if c.err == nil && (c.meta == nil || uint64(len(c.pages)) < c.meta.pages) {
		c.unread.Write(p)
		for c.readMeta(); c.meta != nil && c.readPage(); {
		}
	}
	return len(p), nil
}

// readMeta takes the newer of the two copies, or the one that a crash left whole.
func (c *pageChecker) readMeta() {
	data, size := c.unread.Bytes(), os.Getpagesize()
	if c.meta != nil || len(data) < pageHeaderSize+metaSize {
		return
	}
	first := parseMeta(data)
	if first != nil {
		size = int(first.pageSize)
	}
	if len(data) < 2*size {
		return
	}
	if c.meta = parseMeta(data[size:]); c.meta == nil || first != nil && first.transaction >= c.meta.transaction {
		c.meta = first
	}
	if c.meta == nil {
		c.err = &PageError{Problem: "is no header of a database, and neither is its copy"}
	}
}

// readPage reports whether it had the bytes for the next page.
func (c *pageChecker) readPage() bool {
	data, id, size := c.unread.Bytes(), uint64(len(c.pages)), c.meta.pageSize
	if id >= c.meta.pages || uint64(len(data)) < size {
		return false
	}
	var page pageSummary
	kind, further := native.Uint16(data[8:]), native.Uint32(data[12:])
	switch span := (uint64(further) + 1) * size; {
	case native.Uint64(data) != id || kind != branchPage && kind != leafPage && kind != freelistPage || id+uint64(further) >= c.meta.pages:
		page.blank = data[0] == 0 && bytes.Count(data[:size], []byte{0}) == int(size)
	case kind == freelistPage || span > maxPageSpan:
		page = pageSummary{kind: kind, further: further}
	case uint64(len(data)) < span:
		return false
	default:
		page = summarize(data[:span], false)
	}
	// Only one page on: this may be a free page, whose further pages have been used again.
	c.unread.Next(int(size))
	c.pages = append(c.pages, page)
	return true
}

func summarize(data []byte, inline bool) pageSummary {
	page := pageSummary{kind: native.Uint16(data[8:]), further: native.Uint32(data[12:])}
	count := uint64(native.Uint16(data[10:]))
	broken := func(problem string) pageSummary {
		page.pageContents = &pageContents{problem: problem}
		return page
	}
	switch {
	case pageHeaderSize+count*elementSize > uint64(len(data)):
		return broken("claims more entries than it has room for")
	case count == 0 && page.kind == branchPage:
		return broken("leads to no other page")
	case count == 0:
		return page
	}
	page.pageContents = &pageContents{}
	var previous []byte
	for i := range count {
		element := data[pageHeaderSize+i*elementSize:]
		field := func(n int) uint64 { return uint64(native.Uint32(element[4*n:])) }
		offset, keySize, valueSize := field(1), field(2), field(3)
		if page.kind == branchPage {
			offset, keySize, valueSize = field(0), field(1), 0
		}
		if offset+keySize+valueSize > uint64(len(element)) || keySize == 0 || keySize > 1<<15 {
			return broken("has an entry that lies outside it")
		}
		key, value := element[offset:][:keySize], element[offset+keySize:][:valueSize]
		if i == 0 {
			page.first = string(key)
		} else if bytes.Compare(previous, key) >= 0 {
			return broken("has its entries out of order")
		}
		previous = key
		switch {
		case page.kind == branchPage:
			page.children = append(page.children, child{string(key), native.Uint64(element[8:])})
		case field(0)&bucketEntry == 0:
			page.badRecord = page.badRecord || !isMessage(value)
		case inline || valueSize < bucketSize || native.Uint64(value) == 0 && valueSize < bucketSize+pageHeaderSize:
			return broken("has a damaged bucket")
		case native.Uint64(value) != 0:
			page.children = append(page.children, child{string(key), native.Uint64(value)})
		default:
			if inner := summarize(value[bucketSize:], true); inner.kind != leafPage || inner.pageContents != nil && inner.problem != "" {
				return broken("has a damaged bucket")
			}
		}
	}
	page.last = string(previous)
	return page
}

func isMessage(data []byte) bool {
	for len(data) > 0 {
		_, _, size := protowire.ConsumeField(data)
		if size < 0 {
			return false
		}
		data = data[size:]
	}
	return true
}

// check returns the first damage in the pages that are in use.
func (c *pageChecker) check() error {
	switch {
	case c.err != nil:
		return c.err
	case c.meta == nil:
		return errors.New("it is too short for a database")
	case uint64(len(c.pages)) < c.meta.pages:
		return fmt.Errorf("it is cut short, at page %d of %d", len(c.pages), c.meta.pages)
	}
	if id := c.meta.freelist; id != noFreelist && (id >= c.meta.pages || c.pages[id].kind != freelistPage) {
		return &PageError{id, id * c.meta.pageSize, "is not the list of free pages"}
	}
	return c.checkTree(c.meta.root, keyRange{}, 0)
}

// keyRange is what a page may hold: keys from low up to but not including high, unless that is empty.
type keyRange struct {
	low, high string
	records   bool // the values are etcd's records
}

func (c *pageChecker) checkTree(id uint64, keys keyRange, depth int) error {
	damage := func(problem string) error { return &PageError{id, id * c.meta.pageSize, problem} }
	if id >= c.meta.pages {
		return damage("is referred to, but lies past the end")
	}
	page := c.pages[id]
	switch {
	case page.blank:
		return damage("holds only zeros")
	case page.kind != branchPage && page.kind != leafPage:
		return damage("has been overwritten")
	}
	for i := range uint64(page.further) + 1 {
		if c.pages[id+i].used || depth > maxDepth {
			return damage("is in use twice")
		}
		c.pages[id+i].used = true
	}
	switch {
	case page.pageContents == nil:
		return nil
	case page.problem != "":
		return damage(page.problem)
	case page.first < keys.low || keys.high != "" && page.last >= keys.high:
		return damage("holds entries that belong elsewhere")
	case page.badRecord && keys.records:
		return damage("holds a record that cannot be read")
	}
	for i, next := range page.children {
		below := keyRange{low: next.key, high: keys.high, records: keys.records}
		if page.kind == leafPage {
			below = keyRange{records: next.key == string(schema.Key.Name())}
		} else if i+1 < len(page.children) {
			below.high = page.children[i+1].key
		}
		if err := c.checkTree(next.page, below, depth+1); err != nil {
			return err
		}
	}
	return nil
}
