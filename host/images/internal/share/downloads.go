package share

import (
	"sync"
	"time"

	"github.com/opencontainers/go-digest"
)

// betweenSources is how long containerd may take from one request for a blob to the next, or to write its end.
const betweenSources = 10 * time.Second

// Downloads knows which blobs this node's containerd is fetching. Their files cannot tell: containerd
// writes a megabyte at a time, which on a slow link is minutes apart. The zero value is ready.
type Downloads struct {
	mu       sync.Mutex
	requests map[digest.Digest]int
}

// Begin notes a request for a blob.
func (s *Downloads) Begin(d digest.Digest) (end func()) {
	s.add(d, 1)
	return func() { time.AfterFunc(betweenSources, func() { s.add(d, -1) }) }
}

func (s *Downloads) add(d digest.Digest, n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.requests == nil {
		s.requests = map[digest.Digest]int{}
	}
	if s.requests[d] += n; s.requests[d] == 0 {
		delete(s.requests, d)
	}
}

func (s *Downloads) active(d digest.Digest) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.requests[d] > 0
}
