package autonomy

import (
	"encoding/json"
	"io"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/framer"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/postern-project/postern/host/agent/internal/apicache"
)

func writeObject(w http.ResponseWriter, object runtime.Object) {
	data, err := apicache.Encode(object)
	if err != nil {
		writeError(w, apierrors.NewInternalError(err))
		return
	}
	w.Header().Set("Content-Type", runtime.ContentTypeProtobuf)
	_, _ = w.Write(data)
}

func writeError(w http.ResponseWriter, err *apierrors.StatusError) {
	status := err.Status()
	status.APIVersion, status.Kind = "v1", "Status"
	w.Header().Set("Content-Type", runtime.ContentTypeJSON)
	w.WriteHeader(int(status.Code))
	_ = json.NewEncoder(w).Encode(status)
}

// An eventWriter writes the answer to a watch.
type eventWriter struct {
	frames io.Writer
	flush  func() error
}

func newEventWriter(w http.ResponseWriter) eventWriter {
	w.Header().Set("Content-Type", runtime.ContentTypeProtobuf+";stream=watch")
	e := eventWriter{framer.NewLengthDelimitedFrameWriter(w), http.NewResponseController(w).Flush}
	_ = e.flush() // the client waits for the header
	return e
}

func (e eventWriter) writeFrame(frame []byte) error {
	if _, err := e.frames.Write(frame); err != nil {
		return err
	}
	return e.flush()
}

func (e eventWriter) write(kind watch.EventType, object runtime.Object) error {
	data, err := apicache.Encode(object)
	if err == nil {
		data, err = (&metav1.WatchEvent{Type: string(kind), Object: runtime.RawExtension{Raw: data}}).Marshal()
	}
	if err != nil {
		return err
	}
	return e.writeFrame(data)
}
