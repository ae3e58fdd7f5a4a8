package autonomy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/framer"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/postern-project/postern/host/agent/internal/apicache"
)

// maxEventBytes is several times the largest object that the API takes.
const maxEventBytes = 16 << 20

var errListAgain = apierrors.NewResourceExpired("this node's offline cache needs a new list")

// send calls the API server, and forgets whatever it refuses.
func (p *Proxy) send(ctx context.Context, r *request) (*http.Response, error) {
	response, err := p.upstream.send(ctx, r)
	if err != nil {
		return nil, err
	}
	switch response.StatusCode {
	case http.StatusUnauthorized:
		p.erase(errors.New("the API server does not accept this node's certificate"))
		p.unauthorized.Store(true)
	case http.StatusForbidden, http.StatusNotFound:
		if r.verb == verbWatch || r.isKept() {
			p.store.Remove(r.key)
			p.reads.setFresh(r.key, false)
		}
	case http.StatusOK:
		if r.key.Client == apicache.Kubelet && p.unauthorized.CompareAndSwap(true, false) {
			p.reopen()
		}
	}
	return response, nil
}

// forward passes a request on, and records the answer. After an error it has written nothing.
func (p *Proxy) forward(ctx context.Context, w http.ResponseWriter, r *request) error {
	fresh := p.reads.isFresh(r.key)
	switch from := r.url.Query().Get("resourceVersion"); {
	// The events would be applied to a list that they do not follow from.
	case r.verb == verbWatch && !fresh && from != "" && from != "0":
		writeError(w, errListAgain)
		return nil
	case r.verb == verbWatch:
		defer p.reads.watch(r.key)()
	case r.verb == verbList && !fresh:
		// The version may be one that was made up offline, and "any" could go back in time.
		r.removeParameters("limit", "resourceVersion", "resourceVersionMatch")
	case r.verb == verbList:
		r.removeParameters("limit")
	}
	slow := time.AfterFunc(slowAfter, func() { p.link.doubt() })
	defer slow.Stop()
	response, err := p.send(ctx, r)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode >= http.StatusInternalServerError {
		p.link.doubt()
	}
	if r.verb == verbWatch && response.StatusCode == http.StatusOK {
		slow.Stop()
		p.relayWatch(w, r.key, response)
		return nil
	}
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return err
	}
	if r.isKept() && response.StatusCode/100 == 2 {
		p.record(r.key, body)
		if r.verb == verbList {
			p.reads.setFresh(r.key, true)
		}
	}
	maps.Copy(w.Header(), response.Header)
	w.WriteHeader(response.StatusCode)
	_, _ = w.Write(body)
	return nil
}

func (p *Proxy) record(key apicache.Key, body []byte) {
	answer, err := apicache.Decode(body)
	if err == nil {
		err = p.store.Put(key, answer)
	}
	if err != nil {
		p.store.Remove(key)
		p.log.Warn("Cannot keep an answer in the offline cache", "path", key.Path(), "error", err)
	}
	if key.Resource == "pods" {
		p.sweepSoon()
	}
}

// relayWatch passes events on as they came, so a newer server's fields survive.
func (p *Proxy) relayWatch(w http.ResponseWriter, key apicache.Key, response *http.Response) {
	maps.Copy(w.Header(), response.Header)
	out, in := newEventWriter(w), framer.NewLengthDelimitedFrameReader(response.Body)
	buffer := make([]byte, 4<<10)
	for {
		frame, err := readFrame(in, buffer)
		if err != nil {
			return // the client watches again
		}
		if err := p.apply(key, frame); err != nil {
			p.store.Remove(key)
			p.log.Debug("Cannot keep an event in the offline cache", "path", key.Path(), "error", err)
		}
		if out.writeFrame(frame) != nil {
			return
		}
	}
}

func readFrame(frames io.Reader, buffer []byte) (frame []byte, err error) {
	for err = io.ErrShortBuffer; errors.Is(err, io.ErrShortBuffer) && len(frame) < maxEventBytes; {
		var n int
		n, err = frames.Read(buffer)
		frame = append(frame, buffer[:n]...)
	}
	return frame, err
}

func (p *Proxy) apply(key apicache.Key, frame []byte) error {
	var event metav1.WatchEvent
	if err := event.Unmarshal(frame); err != nil {
		return err
	}
	kind := watch.EventType(event.Type)
	if kind == watch.Error {
		return nil // the client lists again
	}
	decoded, err := apicache.Decode(event.Object.Raw)
	if err != nil {
		return err
	}
	object, ok := decoded.(apicache.Object)
	if !ok {
		return fmt.Errorf("%T is not an API object", decoded)
	}
	p.store.Apply(key, kind, object)
	if kind == watch.Deleted && key.Resource == "pods" {
		p.sweepSoon()
	}
	return nil
}
