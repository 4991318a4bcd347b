// The happens-before order of streams and the host, as vector clocks, and the races that it shows.
//
// Every operation runs at once here, so a race changes no result. It is only reported.
#pragma once
#include <c10/core/Stream.h>

#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace simulated {

// For each stream, how many of its operations are known to be complete.
struct Clock {
  std::vector<uint64_t> counts;

  uint64_t of(size_t stream) const { return stream < counts.size() ? counts[stream] : 0; }
  void join(const Clock& other) {
    if (counts.size() < other.counts.size()) counts.resize(other.counts.size());
    for (size_t i = 0; i < other.counts.size(); ++i)
      counts[i] = std::max(counts[i], other.counts[i]);
  }
};

struct Range {
  uintptr_t start, end;
  bool writes;
};

class Order {
 public:
  static Order& get() {
    static auto* order = new Order;
    return *order;
  }

  using Report = void (*)(const char*);
  void report_to(Report report) {
    Lock lock(*this);
    report_ = report;
    for (auto& stream : streams_) stream.accesses.clear(), stream.freed.clear();
  }
  bool is_on() const { return report_; }

  // An operation on a stream. Returns the time at which it is complete.
  Clock enqueue(c10::Stream on, const std::vector<Range>& ranges, const std::string& name,
                bool keeps_alive = false) {
    Lock lock(*this);
    const size_t index = slot(on);
    ++now(index).counts[index];
    for (const auto& range : ranges) {
      Access access{range, serial_at(range.start), now(index).of(index), name, keeps_alive};
      check(access, now(index), "");
      if (report_) streams_[index].accesses.push_back(access);
      touches_host_ |= report_ && !name.starts_with("c10d::") && !is_on_device(range.start);
    }
    return now(index);
  }

  void on_host(const Range& range, const std::string& name) {
    Lock lock(*this);
    if (is_on_device(range.start)) return;  // gloo's threads, which stand in for the device
    check({range, serial_at(range.start), 0, name}, host_, "the host's ");
  }

  // Whether a stream may still be using host memory.
  bool touches_host() const { return touches_host_; }

  Clock time(c10::Stream stream) {
    Lock lock(*this);
    return now(slot(stream));
  }
  void stream_waits(c10::Stream stream, const Clock& time) {
    Lock lock(*this);
    now(slot(stream)).join(time);
  }
  void host_waits(const Clock& time) {
    Lock lock(*this);
    host_.join(time);
    bool is_idle = true;
    for (size_t i = 0; i < streams_.size(); ++i) {
      auto& accesses = streams_[i].accesses;
      while (!accesses.empty() && accesses.front().time <= host_.of(i)) accesses.pop_front();
      is_idle &= accesses.empty();
    }
    if (is_idle) touches_host_ = false;
  }
  void host_waits_for_all() {
    Clock all;
    {
      Lock lock(*this);
      for (const auto& stream : streams_) all.join(stream.clock);
    }
    host_waits(all);
  }

  // A caching allocator hands a freed block to the next tensor of the block's own stream.
  void allocate(c10::Stream on, const void* data, size_t bytes) {
    if (!bytes) return;
    Lock lock(*this);
    const size_t index = slot(on);
    const auto start = reinterpret_cast<uintptr_t>(data);
    blocks_[start] = {start + bytes, ++serials_, index};
    for (const auto& [user, access] : std::exchange(streams_[index].freed, {}))
      if (access.time > now(index).of(user)) race("the reuse of freed memory", access);
    if (report_ && streams_.size() > 1)
      streams_[index].accesses.push_back({{start, start + bytes, true},
                                          serials_,
                                          now(index).of(index),
                                          "the memory's last owner"});
  }

  void free(const void* data) {
    Lock lock(*this);
    const auto found = blocks_.find(reinterpret_cast<uintptr_t>(data));
    if (found == blocks_.end()) return;
    const Block& block = found->second;
    for (size_t i = 0; i < streams_.size() && block.stream != kPinned; ++i) {
      if (i == block.stream || block.recorded.contains(i)) continue;
      const auto& accesses = streams_[i].accesses;
      const uint64_t known = now(block.stream).of(i);
      for (auto each = accesses.rbegin(); each != accesses.rend() && each->time > known; ++each)
        if (each->serial == block.serial && !each->keeps_alive)
          streams_[block.stream].freed.emplace_back(i, *each);
    }
    blocks_.erase(found);
  }

  // torch's pinned allocator waits for its copies itself before it reuses a block.
  void allocate_pinned(const void* data, size_t bytes) {
    Lock lock(*this);
    const auto start = reinterpret_cast<uintptr_t>(data);
    blocks_[start] = {start + bytes, ++serials_, kPinned};
  }

  void record_stream(const void* data, c10::Stream stream) {
    Lock lock(*this);
    if (auto* block = block_at(reinterpret_cast<uintptr_t>(data)))
      block->recorded.insert(slot(stream));
  }

 private:
  static constexpr size_t kPinned = -1;

  struct Access {
    Range range;
    uint64_t serial;  // of the allocation, since addresses come back; 0 for plain host memory
    uint64_t time;
    std::string name;
    bool keeps_alive = false;
  };
  struct Stream {
    Clock clock;
    std::deque<Access> accesses;  // those that the host has not waited for
    std::vector<std::pair<size_t, Access>> freed;
  };
  struct Block {
    uintptr_t end;
    uint64_t serial;
    size_t stream;
    std::set<size_t> recorded = {};
  };

  // Reports once the mutex is free, since the report takes Python's lock.
  struct Lock {
    Order& order;
    explicit Lock(Order& of) : order(of) { order.mutex_.lock(); }
    ~Lock() {
      const auto found = std::exchange(order.found_, {});
      const Report report = order.report_;
      order.mutex_.unlock();
      if (report && !found.empty()) report(found.c_str());
    }
  };

  size_t slot(c10::Stream stream) {
    const auto [found, is_new] =
        slots_.try_emplace({stream.device_index(), stream.id()}, slots_.size());
    if (is_new) streams_.push_back({{std::vector<uint64_t>(slots_.size())}});
    return found->second;
  }

  // Whatever the host has waited for comes before all that it enqueues later.
  Clock& now(size_t stream) {
    streams_[stream].clock.join(host_);
    return streams_[stream].clock;
  }

  Block* block_at(uintptr_t address) {
    auto after = blocks_.upper_bound(address);
    if (after == blocks_.begin() || address >= std::prev(after)->second.end) return nullptr;
    return &std::prev(after)->second;
  }
  uint64_t serial_at(uintptr_t address) {
    const Block* block = block_at(address);
    return block ? block->serial : 0;
  }
  bool is_on_device(uintptr_t address) {
    const Block* block = block_at(address);
    return block && block->stream != kPinned;
  }

  void check(const Access& ours, const Clock& known, const char* owner) {
    for (size_t i = 0; i < streams_.size(); ++i) {
      const auto& accesses = streams_[i].accesses;
      for (auto each = accesses.rbegin(); each != accesses.rend() && each->time > known.of(i);
           ++each) {
        const bool overlaps = each->serial == ours.serial && each->range.start < ours.range.end &&
                              ours.range.start < each->range.end;
        if (overlaps && (each->range.writes || ours.range.writes))
          return race(owner + ours.name, *each);
      }
    }
  }

  void race(const std::string& later, const Access& earlier) {
    found_ = "No wait orders " + later + " after " + earlier.name + ".";
  }

  std::mutex mutex_;
  Report report_ = nullptr;
  std::string found_;
  std::map<std::pair<int, int64_t>, size_t> slots_;
  std::deque<Stream> streams_;
  std::map<uintptr_t, Block> blocks_;
  Clock host_;
  uint64_t serials_ = 0;
  bool touches_host_ = false;
};

}  // namespace simulated
