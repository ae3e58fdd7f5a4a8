package autonomy

import (
	"context"
	"encoding/json"
	"net/http"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/postern-project/postern/host/agent/internal/apicache"
)

var errOffline = apierrors.NewServiceUnavailable("this node is offline, and its cache has no answer to that")

// answerOffline answers from the cache. A watch lasts until ctx ends.
func (p *Proxy) answerOffline(ctx context.Context, w http.ResponseWriter, r *request) {
	switch {
	case r.readsEndpoints():
		p.answerEndpoints(ctx, w, r)
	case r.verb == verbWatch:
		newEventWriter(w)
		<-ctx.Done()
	case r.verb == verbPodStatus:
		p.notePodStatus(w, r)
	case r.verb == verbOther:
		writeError(w, errOffline)
	default:
		answer := p.store.Get(r.key)
		if answer == nil {
			// Never an empty list: the kubelet would end every pod.
			writeError(w, errOffline)
			return
		}
		p.reads.setFresh(r.key, false)
		writeObject(w, answer)
	}
}

// notePodStatus is how the node learns its pods' addresses and readiness. Once the
// kubelet sees the server's pods again, it reports whatever differs there.
func (p *Proxy) notePodStatus(w http.ResponseWriter, r *request) {
	old, ok := p.store.Get(r.key).(*corev1.Pod)
	if !ok {
		writeError(w, errOffline)
		return
	}
	var pod corev1.Pod
	text, err := json.Marshal(old)
	if err == nil {
		text, err = strategicpatch.StrategicMergePatch(text, r.body, pod)
	}
	if err == nil {
		err = json.Unmarshal(text, &pod)
	}
	switch {
	case err != nil:
		writeError(w, apierrors.NewBadRequest(err.Error()))
	case pod.UID != old.UID: // the kubelet's precondition
		writeError(w, errOffline)
	default:
		p.store.Edit(apicache.Kubelet, "pods", &pod)
		writeObject(w, &pod)
	}
}

func (p *Proxy) answerEndpoints(ctx context.Context, w http.ResponseWriter, r *request) {
	stored, ok := p.store.Get(r.key).(*discoveryv1.EndpointSliceList)
	if !ok {
		writeError(w, errOffline)
		return
	}
	p.reads.setFresh(r.key, false)
	if r.verb == verbList {
		list, view := &discoveryv1.EndpointSliceList{ListMeta: stored.ListMeta}, p.view()
		for i := range stored.Items {
			list.Items = append(list.Items, *withNewVersion(view.Slice(&stored.Items[i])))
		}
		writeObject(w, list)
		return
	}
	events, sent := newEventWriter(w), make([]*discoveryv1.EndpointSlice, len(stored.Items))
	for {
		changed := p.store.Changed()
		view := p.view()
		for i := range stored.Items {
			if slice := view.Slice(&stored.Items[i]); !equality.Semantic.DeepEqual(slice, sent[i]) {
				if sent[i] = slice; events.write(watch.Modified, withNewVersion(slice.DeepCopy())) != nil {
					return
				}
			}
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// withNewVersion is needed because an informer drops an update whose version is unchanged.
func withNewVersion(slice *discoveryv1.EndpointSlice) *discoveryv1.EndpointSlice {
	slice.ResourceVersion = strconv.FormatInt(time.Now().UnixNano(), 10)
	return slice
}
